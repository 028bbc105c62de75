"""Tokenises a decision into the forms that the engine reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from denoised.chat.decisions import Decision, Question, asked_alone, asked_together
from denoised.chat.images import GivenImage
from denoised.chat.parser import ParseOptions, ReplyParser
from denoised.chat.prompts import Chat
from denoised.chat.syntax import GEMMA
from denoised.decoding.forms import Form, Line
from denoised.decoding.prompt import MediaSpan, Prompt
from denoised.decoding.shape import StepShape
from denoised.errors import InvalidRequest
from denoised.serving.model import Model
from denoised.steps.arrays import Ints, shared_length

_SHOWN_CHARACTERS = 64  # of a state, so that the tokens next to a question are the real ones


@dataclass(frozen=True)
class FormWriter:
    model: Model
    shape: StepShape
    at_most: int  # tokens of a prompt

    def write(self, decision: Decision) -> tuple[Prompt, tuple[Form, ...]]:
        """Returns what all prompts start with, and the forms."""
        prompts = _Prompts(partial(self._prompt, decision.images), decision)
        questions = self._jointly(decision) if decision.joint else self._singly(decision)
        common = None
        forms: list[Form] = []
        for question, lines in questions:
            prompt = prompts.of(question)
            if common is None:
                common = prompt
            # What this prompt does not share becomes a part of each earlier form.
            common, unshared = np.split(common, [shared_length(common, prompt)])
            forms = [replace(form, rest=np.append(unshared, form.rest)) for form in forms]
            end = self._end_of_turn(prompt)
            pad = self.model.traits.pad_token
            rest = prompt[len(common) :].copy()
            forms.append(Form(rest=rest, lines=lines, end=end, padding=end if pad is None else pad))
            if len(prompt) >= self.at_most:
                break  # it will be refused as too long
        assert common is not None
        if any(span.end > len(common) for span in prompts.spans):
            reason = "this chat template puts them after the question"
            raise InvalidRequest(f"images: {reason}", param="images")
        return Prompt(common, prompts.spans), tuple(forms)

    def _singly(self, decision: Decision) -> Iterator[tuple[str, list[Line]]]:
        for question in decision.questions:
            text, line = self._labelled(question, "")
            yield asked_alone(text), [line]

    def _jointly(self, decision: Decision) -> Iterator[tuple[str, list[Line]]]:
        """Questions that do not fit one reply go on in another."""
        texts: dict[int, str] = {}
        lines: list[Line] = []
        for number, question in enumerate(decision.questions, 1):
            lead = f"{number}: "
            text, line = self._labelled(question, f"\n{lead}" if lines else lead)
            if lines and not self._fit_one_reply([*lines, line]):
                yield asked_together(texts), lines
                texts = {}
                lines = []
                text, line = self._labelled(question, lead)
            texts[number] = text
            lines.append(line)
        yield asked_together(texts), lines

    def _fit_one_reply(self, lines: list[Line]) -> bool:
        most = self.shape.longest_form
        return most is None or sum(len(line.lead) + 1 for line in lines) <= most

    def _labelled(self, question: Question, lead: str) -> tuple[str, Line]:
        reads_lists = self.model.reads_option_lists
        if not reads_lists:
            lead += "The answer is "  # such a model would otherwise start a sentence
        for labels in question.labellings(by_name=self.shape.is_causal):
            if line := self._line(lead, labels):
                if not self._fit_one_reply([line]):
                    raise InvalidRequest("this server's canvas is too short to hold an answer")
                return question.text(labels, always_lists=reads_lists), line
        raise InvalidRequest("this model's vocabulary has no single tokens to label options with")

    def _line(self, lead: str, labels: Sequence[str]) -> Line | None:
        """Returns None unless the model can tell the labels apart."""
        lines = [np.array(self._encode(lead + label), np.int32) for label in labels]
        own_lead = np.array(self._encode(lead), np.int32)
        blank = min(shared_length(lines[0], line) for line in lines)
        if self.shape.is_causal:  # it scores the whole label
            blank = min(blank, shared_length(own_lead, lines[0]))
        elif len(lines) == 1:  # no other label shows where it starts
            blank -= 1
        options: list[list[list[int]]] = [[line[blank:].tolist()] for line in lines]
        if not self._tell_apart([spellings[0] for spellings in options]):
            return None
        if blank <= len(own_lead):  # each label starts in the blank
            for others in self._other_spellings(labels):
                # Another spelling counts only if every option has one, or it would favour some.
                taken = [spelling for spellings in options for spelling in spellings]
                if self._tell_apart(taken + others):
                    for spellings, other in zip(options, others, strict=True):
                        spellings.append(other)
        return Line(lines[0][:blank].tolist(), options)

    def _other_spellings(self, labels: Sequence[str]) -> Iterator[list[list[int]]]:
        for style in (str, str.capitalize, str.lower):
            for space in ("", " "):
                yield [self._encode(space + style(label)) for label in labels]

    def _tell_apart(self, spellings: list[list[int]]) -> bool:
        """Only a causal pass can score a label of several tokens."""
        lengths = {len(spelling) for spelling in spellings}
        can_be_scored = 0 not in lengths if self.shape.is_causal else lengths == {1}
        return can_be_scored and len(set(map(tuple, spellings))) == len(spellings)

    def _encode(self, text: str) -> list[int]:
        return self.model.tokenizer.encode_plain(text)

    def _prompt(self, images: Sequence[GivenImage], chat: Chat) -> Prompt:
        """The answer must come next, so a thought is closed in the prompt."""
        model = self.model
        prompt = model.encode(chat, self.at_most, images)
        parser = ReplyParser(model.tokenizer, model.syntax, ParseOptions(), prompt.tokens)
        closing = ""
        if channel := parser.thinking:
            closing = channel.close + channel.padding
        elif model.syntax.thoughts == GEMMA.thoughts and not parser.has_thought:
            closing = GEMMA.thoughts[0].empty  # it starts every reply with a thought
        return prompt.extended(model.tokenizer.encode(closing, add_bos=False))

    def _end_of_turn(self, prompt: Ints) -> int:
        """The user's turn ends as the model's does."""
        ends = self.model.traits.end_tokens
        in_prompt = prompt[np.isin(prompt, list(ends))]
        return int(in_prompt[-1]) if len(in_prompt) else min(ends, default=0)


class _Prompts:
    """Tokenises a decision's prompts, but its state and its instructions only once.

    A later prompt is the first one, with the ending that its question gets after a short state.
    """

    def __init__(self, encode: Callable[[Chat], Prompt], decision: Decision) -> None:
        self._encode = encode
        self._decision = decision
        self._short = replace(
            decision,
            images=(),
            state=decision.state[-_SHOWN_CHARACTERS:],
            instructions=decision.instructions[-_SHOWN_CHARACTERS:],
        )
        self.spans: tuple[MediaSpan, ...] = ()  # of the first prompt
        self._first: tuple[Ints, Ints] | None = None  # with the whole state, and the short one

    def of(self, question: str) -> Ints:
        short = self._encode(self._short.chat(question)).tokens
        if not self._first:
            first = self._encode(self._decision.chat(question))
            self.spans = first.spans
            self._first = first.tokens, short
        whole, first_short = self._first
        shared = shared_length(first_short, short)
        kept = len(whole) - len(first_short[shared:])
        if np.array_equal(whole[kept:], first_short[shared:]):
            return np.concatenate([whole[:kept], short[shared:]])
        return self._encode(self._decision.chat(question)).tokens  # the template moved the question
