"""The names under which the prompt cache knows a prompt's blocks.

A block's name is a hash of its owner and of all that the block attends to. So prompts share the
blocks of a common prefix, and an edited prompt loses only the blocks from the edit on.
"""

import hashlib
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from denoised.decoding.prompt import Prompt
from denoised.decoding.task import Task
from denoised.runtime.kv_cache import BLOCK_TOKENS
from denoised.steps.arrays import rounded_down, rounded_up


@dataclass(frozen=True, kw_only=True)
class CacheKey:
    names: list[bytes]  # one for each full block of the prompt
    prompt: Prompt
    causal_block: int = 1
    is_private: bool = False  # only the running jobs of one request share these blocks

    @classmethod
    def of(cls, task: Task[Any]) -> "CacheKey":
        shape = task.parameters.shape
        if task.cache_owner is not None:
            return cls.of_prompt(task.cacheable, task.cache_owner, shape.prefix_unit)
        if task.request is None or not shape.has_prefill:
            return cls(names=[], prompt=task.prompt)
        key = cls.of_prompt(task.cacheable, task.request, shape.prefix_unit)
        return replace(key, is_private=True)

    @classmethod
    def of_prompt(cls, prompt: Prompt, owner: str | int, causal_block: int = 1) -> "CacheKey":
        running = hashlib.sha256(repr((owner, causal_block)).encode())
        names = []
        hashed = 0
        for end in range(BLOCK_TOKENS, rounded_down(len(prompt), causal_block) + 1, BLOCK_TOKENS):
            seen = rounded_up(end, causal_block)
            running.update(prompt.tokens[hashed:seen].tobytes() + b"|")
            for span in prompt.spans:
                if hashed <= span.start < seen:
                    running.update(repr((span.start, span.end, span.picture.digest)).encode())
            names.append(running.digest())
            hashed = seen
        return cls(names=names, prompt=prompt, causal_block=causal_block)

    def up_to(self, tokens: int) -> "CacheKey":
        return replace(self, names=self.names[: self.blocks_in(tokens)])

    def blocks_in(self, tokens: int) -> int:
        return tokens // BLOCK_TOKENS

    def shared_with(self, names: list[bytes]) -> int:
        """Returns how many blocks this prompt can take from the start of another."""
        # A name covers all before it, so all names after a different one differ too.
        both = range(min(len(self.names), len(names)))
        blocks = bisect_left(both, True, key=lambda index: self.names[index] != names[index])
        while not self.may_resume_after(blocks):
            blocks -= 1
        return blocks

    def prefilled_by(self, blocks: int) -> int:
        """Returns how many tokens need no prefill, if this many blocks are cached."""
        return rounded_down(blocks * BLOCK_TOKENS, self.causal_block)

    def may_resume_after(self, blocks: int) -> bool:
        """Whether a prefill may start there. It never starts inside a media span."""
        return not self.prompt.span_across(self.prefilled_by(blocks))
