"""Tokenises a decision into the forms that the engine reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from denoised.chat.decisions import Decision, Question
from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.prompts import Chat
from denoised.chat.syntax import GEMMA
from denoised.decoding.forms import Form, Line
from denoised.decoding.method import Method
from denoised.decoding.predictor import shared_length
from denoised.errors import InvalidRequest
from denoised.serving.model import Model
from denoised.steps import Ints


@dataclass(frozen=True)
class FormWriter:
    model: Model
    method: Method
    at_most: int  # tokens of a prompt

    def write(self, decision: Decision) -> tuple[Ints, tuple[Form, ...]]:
        """Returns what all prompts start with, and the forms."""
        common, forms = None, list[Form]()
        for chat, lines in self._jointly(decision) if decision.joint else self._singly(decision):
            prompt = self._prompt(chat)
            common = prompt if common is None else common
            common, lost = np.split(common, [shared_length(common, prompt)])
            forms = [replace(form, rest=np.append(lost, form.rest)) for form in forms]
            end = self._end_of_turn(prompt)
            padding = end if (pad := self.model.traits.pad_token) is None else pad
            forms.append(Form(prompt[len(common) :].copy(), lines, end, padding))
            if len(prompt) >= self.at_most:
                break  # it will be refused as too long
        assert common is not None
        return common, tuple(forms)

    def _singly(self, decision: Decision) -> Iterator[tuple[Chat, list[Line]]]:
        for question in decision.questions:
            text, line = self._labelled(question, "")
            yield decision.alone(text), [line]

    def _jointly(self, decision: Decision) -> Iterator[tuple[Chat, list[Line]]]:
        """Questions that do not fit one reply go on in another."""
        texts, lines, most = dict[int, str](), list[Line](), self.method.longest_form
        for number, question in enumerate(decision.questions, 1):
            text, line = self._labelled(question, "\n" * bool(lines) + f"{number}: ")
            if most and lines and sum(len(each.lead) + 1 for each in [*lines, line]) > most:
                yield decision.together(texts), lines
                texts, lines, (text, line) = {}, [], self._labelled(question, f"{number}: ")
            texts[number] = text
            lines.append(line)
        yield decision.together(texts), lines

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
        """Returns None unless one slot tells the labels apart."""
        lines = [np.array(self._encode(lead + label), np.int32) for label in labels]
        slot = len(reduce(lambda a, b: a[: shared_length(a, b)], lines))
        if len(lines) == 1:  # no other label shows where it starts
            is_causal = self.method.predicts_causally
            slot = len(self._encode(lead.rstrip())) if is_causal else slot - 1
        spellings: list[list[int]] = [line[slot:].tolist() for line in lines]
        if not self._tell_apart(spellings):
            return None
        tokens = [each[:1] for each in spellings]
        if slot <= len(self._encode(lead)):  # each label starts in the slot
            # Another way to write them counts only if it can for all, or it would favour some.
            for style in (str, str.capitalize, str.lower):
                for space in ("", " "):
                    others = [self._encode(space + style(label)) for label in labels]
                    taken = {token for each in tokens for token in each}
                    if self._tell_apart(others) and not taken & {each[0] for each in others}:
                        tokens = [own + each[:1] for own, each in zip(tokens, others, strict=True)]
        return Line(lines[0][:slot].tolist(), tokens, spellings)

    def _tell_apart(self, spellings: list[list[int]]) -> bool:
        """A causal pass needs only their first tokens to differ, as it sees nothing after them."""
        fit = all(len(each) == 1 or (each and self.method.predicts_causally) for each in spellings)
        return fit and len({each[0] for each in spellings}) == len(spellings)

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
