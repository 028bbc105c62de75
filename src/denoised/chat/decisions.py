"""Words a decision as chats, and each reply as lines that each have one position for a label."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from denoised.chat.images import GivenImage, mark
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
        may_use_names = by_name or self.kind != "choice"
        if may_use_names and max(map(len, self.options)) <= _LONGEST_LABEL:
            yield list(self.options)
        yield string.ascii_uppercase[: len(self.options)]

    def text(self, labels: Sequence[str], *, always_lists: bool) -> str:
        has_only_names = list(labels) == list(self.options) and not any(self.options.values())
        if has_only_names and not always_lists:
            return self.instructions
        lines = [self.instructions] if self.instructions else []
        for label, (name, description) in zip(labels, self.options.items(), strict=True):
            parts = [description] if name == label else [name, description]
            meaning = " - ".join(filter(None, parts))
            lines.append(f"{label}: {meaning}" if meaning else label)
        lines.append(f"Answer with one of these only: {', '.join(labels)}.")
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Decision:
    state: str
    questions: list[Question]
    instructions: str
    joint: bool
    variables: dict[str, Any]  # for the template
    images: Sequence[GivenImage] = ()  # which come before the state

    def chat(self, question: str) -> Chat:
        messages = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        # The state comes first, so that all prompts of a decision share it as their prefix.
        marks = "".join(map(mark, range(len(self.images))))
        text = "\n\n".join(filter(None, [self.state, question]))
        messages.append({"role": "user", "content": marks + text})
        variables = self.variables | {"enable_thinking": False}
        return Chat(messages=messages, tools=[], variables=variables)


def asked_alone(question: str) -> str:
    return f"Question: {question}"


def asked_together(questions: dict[int, str]) -> str:
    """Takes the questions' texts by their numbers."""
    numbered = [f"Question {number}: {text}" for number, text in questions.items()]
    return "\n\n".join([*numbered, 'Reply with a line for each question, as "number: answer".'])
