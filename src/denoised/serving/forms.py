"""Tokenises a decision into the forms that the engine reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from denoised.chat.decisions import Decision, Question, asked_alone, asked_together
from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.prompts import Chat
from denoised.chat.syntax import GEMMA
from denoised.decoding.forms import Form, Line
from denoised.decoding.method import Method
from denoised.decoding.scorer import shared_length
from denoised.errors import InvalidRequest
from denoised.serving.model import Model
from denoised.steps.arrays import Ints

_SHOWN_CHARACTERS = 64  # of a state, so that the tokens next to a question are the real ones


@dataclass(frozen=True)
class FormWriter:
    model: Model
    method: Method
    at_most: int  # tokens of a prompt

    def write(self, decision: Decision) -> tuple[Ints, tuple[Form, ...]]:
        """Returns what all prompts start with, and the forms."""
        common, forms, prompts = None, list[Form](), _Prompts(self._prompt, decision)
        for question, lines in (
            self._jointly(decision) if decision.joint else self._singly(decision)
        ):
            prompt = prompts.of(question)
            common = prompt if common is None else common
            common, lost = np.split(common, [shared_length(common, prompt)])
            forms = [replace(form, rest=np.append(lost, form.rest)) for form in forms]
            end = self._end_of_turn(prompt)
            padding = end if (pad := self.model.traits.pad_token) is None else pad
            forms.append(
                Form(rest=prompt[len(common) :].copy(), lines=lines, end=end, padding=padding)
            )
            if len(prompt) >= self.at_most:
                break  # it will be refused as too long
        assert common is not None
        return common, tuple(forms)

    def _singly(self, decision: Decision) -> Iterator[tuple[str, list[Line]]]:
        for question in decision.questions:
            text, line = self._labelled(question, "")
            yield asked_alone(text), [line]

    def _jointly(self, decision: Decision) -> Iterator[tuple[str, list[Line]]]:
        """Questions that do not fit one reply go on in another."""
        texts, lines, most = dict[int, str](), list[Line](), self.method.longest_form
        for number, question in enumerate(decision.questions, 1):
            text, line = self._labelled(question, "\n" * bool(lines) + f"{number}: ")
            if most and lines and sum(len(each.lead) + 1 for each in [*lines, line]) > most:
                yield asked_together(texts), lines
                texts, lines, (text, line) = {}, [], self._labelled(question, f"{number}: ")
            texts[number] = text
            lines.append(line)
        yield asked_together(texts), lines

    def _labelled(self, question: Question, lead: str) -> tuple[str, Line]:
        lists = self.model.reads_option_lists
        lead += "" if lists else "The answer is "  # or such a model would start a sentence
        for labels in question.labellings(by_name=self.method.predicts_causally):
            if line := self._line(lead, labels):
                if (most := self.method.longest_form) is not None and len(line.lead) >= most:
                    raise InvalidRequest("this server's canvas is too short to hold an answer")
                return question.text(labels, always_lists=lists), line
        raise InvalidRequest("this model's vocabulary has no single tokens to label options with")

    def _line(self, lead: str, labels: Sequence[str]) -> Line | None:
        """Returns None unless the model can tell the labels apart."""
        lines = [np.array(self._encode(lead + label), np.int32) for label in labels]
        own_lead = np.array(self._encode(lead), np.int32)
        slot = len(reduce(lambda a, b: a[: shared_length(a, b)], lines))
        if self.method.predicts_causally:  # it scores the whole label
            slot = min(slot, shared_length(own_lead, lines[0]))
        elif len(lines) == 1:  # no other label shows where it starts
            slot -= 1
        spellings: list[list[list[int]]] = [[line[slot:].tolist()] for line in lines]
        if not self._tell_apart([ways[0] for ways in spellings]):
            return None
        if slot <= len(own_lead):  # each label starts in the slot
            for others in self._other_spellings(labels):
                # Another way to write them counts only if it can for all, or it would favour some.
                taken = [way for ways in spellings for way in ways]
                if self._tell_apart(taken + others):
                    spellings = [[*ways, way] for ways, way in zip(spellings, others, strict=True)]
        return Line(lines[0][:slot].tolist(), spellings)

    def _other_spellings(self, labels: Sequence[str]) -> Iterator[list[list[int]]]:
        for style in (str, str.capitalize, str.lower):
            for space in ("", " "):
                yield [self._encode(space + style(label)) for label in labels]

    def _tell_apart(self, spellings: list[list[int]]) -> bool:
        """Only a causal pass can score a label of several tokens."""
        fit = all(len(way) == 1 or (way and self.method.predicts_causally) for way in spellings)
        return fit and len(set(map(tuple, spellings))) == len(spellings)

    def _encode(self, text: str) -> list[int]:
        tokenizer = self.model.tokenizer
        return tokenizer.encode(tokenizer.markers.escape(text), add_bos=False)

    def _prompt(self, chat: Chat) -> Ints:
        """The answer must come next, so a thought is closed in the prompt."""
        model, prompt = self.model, self.model.encode(chat, self.at_most)
        parser, closing = ReplyParser(model.tokenizer, model.syntax, ParseOptions(), prompt), ""
        if channel := parser.thinking:
            closing = channel.close + channel.padding
        elif model.syntax.thoughts == GEMMA.thoughts and not parser.has_thought:
            closing = GEMMA.thoughts[0].empty  # it starts every reply with a thought
        return np.append(prompt, np.array(model.tokenizer.encode(closing, add_bos=False), np.int32))

    def _end_of_turn(self, prompt: Ints) -> int:
        """The user's turn ends as the model's does."""
        ends = self.model.traits.end_tokens
        return int([min(ends, default=0), *prompt[np.isin(prompt, list(ends))]][-1])


class _Prompts:
    """Tokenises a decision's prompts, but its state and its instructions only once.

    A later prompt is the first one, with the ending that its question gets after a short state.
    """

    def __init__(self, encode: Callable[[Chat], Ints], decision: Decision) -> None:
        self._encode = encode
        self._decision = decision
        self._short = replace(
            decision,
            state=decision.state[-_SHOWN_CHARACTERS:],
            instructions=decision.instructions[-_SHOWN_CHARACTERS:],
        )
        self._first: tuple[Ints, Ints] | None = None  # with the whole state, and the short one

    def of(self, question: str) -> Ints:
        short = self._encode(self._short.chat(question))
        if not self._first:
            self._first = self._encode(self._decision.chat(question)), short
        whole, first_short = self._first
        shared = shared_length(first_short, short)
        kept = len(whole) - len(first_short[shared:])
        if np.array_equal(whole[kept:], first_short[shared:]):
            return np.concatenate([whole[:kept], short[shared:]])
        return self._encode(self._decision.chat(question))  # the template moved the question
