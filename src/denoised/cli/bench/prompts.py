"""The benchmark's prompts."""

from itertools import cycle, islice

QUESTIONS = (
    "What is the capital of France?",
    "What do bees make?",
    "Why is the sky blue?",
    "Who wrote Hamlet?",
    "Count from 1 to 12.",
    "Explain what a library is for.",
    "Write JSON for a cat called Tom aged 3.",
    "Give me a tip for sleeping well.",
)
_PROSE = (
    "The path leaves the village by the old mill and follows the stream to a small wood. "
    "From the top of the hill you can see the farms and the long road that runs to the sea. "
    "Most people stop there to rest before they walk down to the bridge on the other side."
)
_WORDS_A_TOKEN = 0.95


def prompt(number: int, tokens: int = 0, label: str = "") -> str:
    """Returns a question after `tokens` of prose. A unique start defeats prompt caches."""
    question = QUESTIONS[number % len(QUESTIONS)]
    if not tokens:
        return question
    return f"Note {label}{number}. {prose(tokens)}\n\n{question}"


def prose(tokens: int) -> str:
    return " ".join(islice(cycle(_PROSE.split()), round(tokens * _WORDS_A_TOKEN)))
