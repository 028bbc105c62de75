"""Words a decision as chats, and each reply as lines with one slot for a label."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from denoised.chat.prompts import Chat

MOST_OPTIONS = len(string.ascii_uppercase)
_LONGEST_LABEL = 100  # characters


@dataclass(frozen=True)
class Question:
    kind: Literal["choice", "noul", "score"]
    instructions: str
    options: dict[str, str]  # each one's name and description, in the order of the prompt

    def labellings(self, *, by_name: bool) -> Iterator[Sequence[str]]:
        """Yields ways to label the options, the best first."""
        if (by_name or self.kind != "choice") and max(map(len, self.options)) <= _LONGEST_LABEL:
            yield list(self.options)
        yield string.ascii_uppercase[: len(self.options)]

    def text(self, labels: Sequence[str], *, always_lists: bool) -> str:
        if (
            not always_lists
            and list(labels) == list(self.options)
            and not any(self.options.values())
        ):
            return self.instructions
        lines = [self.instructions] * bool(self.instructions)
        for label, (name, description) in zip(labels, self.options.items(), strict=True):
            meaning = " - ".join(filter(None, [name * (name != label), description]))
            lines.append(f"{label}: {meaning}" if meaning else label)
        return "\n".join([*lines, f"Answer with one of these only: {', '.join(labels)}."])


@dataclass(frozen=True, kw_only=True)
class Decision:
    state: str
    questions: list[Question]
    instructions: str
    joint: bool
    variables: dict[str, Any]  # for the template

    def chat(self, question: str) -> Chat:
        # The state comes first, so that all prompts of a decision share it as their prefix.
        system = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        user = {"role": "user", "content": "\n\n".join(filter(None, [self.state, question]))}
        return Chat(
            messages=[*system, user],
            tools=[],
            variables=self.variables | {"enable_thinking": False},
        )


def asked_alone(question: str) -> str:
    return f"Question: {question}"


def asked_together(questions: dict[int, str]) -> str:
    """Takes the questions' texts by their numbers."""
    numbered = [f"Question {number}: {text}" for number, text in questions.items()]
    return "\n\n".join([*numbered, 'Reply with a line for each question, as "number: answer".'])
