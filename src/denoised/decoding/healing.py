"""Token healing: the model spells a prompt's last tokens again, and may choose longer ones.

A text that ends in `ran` is tokenised as if the word ended there, so a model would never go on to
`range`. The reply therefore starts with what was taken back, which its reader leaves out.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from denoised.decoding.decoder import Decoder, Setup, advance
from denoised.decoding.reply import NO_PREVIEW, Preview
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Flags, shared_length
from denoised.steps.segment import Steps

NewDecoder = Callable[[GenerateTask[Any], Setup], Decoder]

_OTHER_SEED = 1 << 63


class HealingMatcher:
    """A `Matcher` that allows each token that was taken back, or a longer one in their place."""

    def __init__(self, task: GenerateTask[Any], *, ends_reply: bool) -> None:
        """Unless it `ends_reply`, any text may follow."""
        assert task.healing
        self._healing = task.healing
        self._size = task.traits.vocabulary_size
        self._ends_reply = ends_reply
        self._spelled = 0

    @property
    def complete(self) -> bool:
        return self._ends_reply and self._has_spelled_all

    def accept(self, token: int) -> bool:
        if self._has_spelled_all:
            return True
        if token == self._healing.tokens[self._spelled]:
            self._spelled += 1
        elif token in self._healing.longer[self._spelled]:
            self._spelled = len(self._healing.tokens)
        else:
            return False
        return True

    def take_forced(self, most: int) -> list[int]:
        return []

    def allowed(self) -> Flags:
        allowed = np.full(self._size, self._has_spelled_all)
        if not self._has_spelled_all:
            allowed[self._healing.tokens[self._spelled]] = True
            allowed[self._healing.longer[self._spelled]] = True
        return allowed

    def copy(self) -> "HealingMatcher":
        return copy.copy(self)

    @property
    def _has_spelled_all(self) -> bool:
        return self._spelled == len(self._healing.tokens)


class HealingDecoder:
    """Settles the boundary with one decoder, and writes the reply with another.

    So no constraint changes how the reply is decoded. Where the model keeps the prompt's own
    tokens, the reply is exactly that of the unhealed prompt.
    """

    def __init__(
        self, task: GenerateTask[Any], setup: Setup, *, plain: NewDecoder, for_reply: NewDecoder
    ) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._setup = setup
        self._plain = plain
        self._for_reply = for_reply
        self._decoder: Decoder | None = None

    def steps(self) -> Steps:
        yield from self._spell_again()
        if not self.reply.finish:
            yield from self._write_rest()

    def preview(self) -> Preview:
        return self._decoder.preview() if self._decoder else NO_PREVIEW

    def _spell_again(self) -> Steps:
        assert self._task.healing
        limit = self._task.max_tokens + len(self._task.healing.tokens)
        # With the reply's own seed, the next token would be drawn with the same random number.
        seed = self._task.seed ^ _OTHER_SEED
        task = replace(self._task, max_tokens=limit, blank_tokens=None, seed=seed)
        matcher = HealingMatcher(task, ends_reply=True)
        decoder = self._plain(task, replace(self._setup, matcher=matcher))
        yield from decoder.steps()
        written = decoder.reply
        self.reply.add_room(respelled_length(task, written.tokens))
        self.reply.extend(written.tokens, written.logprobs)

    def _write_rest(self) -> Steps:
        task = self._task
        reply = self.reply
        rest = replace(
            task,
            prompt=task.prompt.extended(reply.tokens),
            healing=None,
            max_tokens=reply.room,
            min_tokens=task.min_tokens - (task.max_tokens - reply.room),
        )
        shape = task.parameters.shape
        # A causal pass has also stored the prompt's last token.
        stored = len(task.prompt) if shape.is_causal else shape.prefilled_length(len(task.prompt))
        self._decoder = self._for_reply(rest, replace(self._setup, prefilled=stored))
        steps = self._decoder.steps()
        segment = next(steps, None)
        while segment:
            reply.follow(self._decoder.reply)
            segment = advance(steps, (yield segment))
        reply.follow(self._decoder.reply)


def respelled_length(task: GenerateTask[Any], written: Sequence[int]) -> int:
    """Returns how many of a reply's first tokens have no new text. They count for no limit."""
    if not task.healing:
        return 0
    return shared_length(task.healing.tokens, np.array(written, np.int32))
