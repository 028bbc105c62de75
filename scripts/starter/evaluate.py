"""Scores starters through the running server, and their base model through `transformers`.

Usage: .venv/bin/python -m scripts.starter.evaluate [base] [shipped] [PRESET] [ADAPTER_FILE] ...
`base` needs the `train` extra. A preset scores the shipped starter on the short facts alone.
"""

import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from denoised.fetch import smol
from denoised.fetch.starter import ADAPTER, base_folder
from scripts.starter.held_out import CONVERSATION, FACTS, OPEN, PREDICTABLE
from scripts.support.server import Server

LIMIT = 192
PRESETS = "exact", "balanced", "fast"
FACT_LIMIT, FACT_CHARACTERS = 40, 120  # an answer counts only near the start of the reply
# A word four times running, or a phrase of up to twelve words three times running.
LOOP = re.compile(r"(?<!\S)(?:(\S+ )\1{3}|((?:\S+ ){2,12}?)\2{2})")


@dataclass(frozen=True)
class Reply:
    text: str
    ended: bool
    tokens: int
    steps: int


@contextmanager
def served(adapter, *flags):
    with tempfile.TemporaryDirectory() as name:
        smol.write_gguf(path := Path(name) / "starter.gguf", base_folder(), adapter)
        with Server(Path(name), "-m", path, *flags) as server:

            def reply(messages, limit):
                response = server.chat(messages=messages, max_tokens=limit).raise_for_status()
                (choice,), record = response.json()["choices"], server.closing_record(response)
                ended = choice["finish_reason"] == "stop"
                return Reply(
                    choice["message"]["content"], ended, record["output_tokens"], record["steps"]
                )

            yield lambda chats, limit: [reply(messages, limit) for messages in chats]


@contextmanager
def base_model():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol.BASE_MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(smol.BASE_MODEL, dtype="float32")

    def replies(chats, limit):
        # The starter's template, which adds no system message of its own.
        inputs = tokenizer.apply_chat_template(
            chats, chat_template=smol.CHAT_TEMPLATE, add_generation_prompt=True,
            padding=True, return_tensors="pt", return_dict=True,
        )  # fmt: skip
        written = model.generate(**inputs, max_new_tokens=limit, do_sample=False)
        for tokens in written[:, inputs["input_ids"].shape[1] :].tolist():
            ended = tokenizer.eos_token_id in tokens
            own = tokens[: tokens.index(tokenizer.eos_token_id)] if ended else tokens
            yield Reply(tokenizer.decode(own), ended, len(own), len(own) + ended)

    yield lambda chats, limit: list(replies(chats, limit))


def right(replies):
    pairs = zip(FACTS.values(), replies, strict=True)
    return mean(bool(re.search(wanted, r.text[:FACT_CHARACTERS], re.I)) for wanted, r in pairs)


def score_preset(name):
    """The rest of the evaluation would take `exact` an hour on a CPU."""
    with served(ADAPTER, "--preset", name) as answer:
        replies = answer([[{"role": "user", "content": each}] for each in FACTS], FACT_LIMIT)
    print(f"{name}: {right(replies):.0%} of the factual questions answered rightly", flush=True)


def measure(answer):
    def ask(prompts, limit=LIMIT, before=()):
        return answer([[*before, {"role": "user", "content": each}] for each in prompts], limit)

    def tokens_a_step(replies):
        return sum(r.tokens for r in replies) / sum(r.steps for r in replies)

    facts, predictable, free = ask(FACTS), ask(PREDICTABLE), ask(OPEN)
    every = facts + predictable + free
    loops = mean(bool(LOOP.search(" ".join(r.text.split()) + " ")) for r in every)
    return {
        "Factual questions answered rightly": f"{right(facts):.0%}",
        "The same, after a long conversation": f"{right(ask(FACTS, FACT_LIMIT, CONVERSATION)):.0%}",
        f"Replies that end within {LIMIT} tokens": f"{mean(r.ended for r in every):.0%}",
        "Replies with a repetition loop": f"{loops:.0%}",
        "Tokens a step: copying, counting and JSON": f"{tokens_a_step(predictable):.2f}",
        "Tokens a step: open questions": f"{tokens_a_step(free):.2f}",
    }


def main(names):
    for name in [name for name in names if name in PRESETS]:
        score_preset(name)
    names, columns = [name for name in names if name not in PRESETS], []
    if not names:
        return
    for name in names:
        model = (
            base_model() if name == "base" else served(ADAPTER if name == "shipped" else Path(name))
        )
        with model as answer:
            columns.append(measure(answer))
    print(f"| Measure | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or ["shipped"])
