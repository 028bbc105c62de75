"""A toy method that the package knows nothing of. As a program, it is `denoised` with that method.

The prompt is prefilled block-causally. Each block of masks is then filled in a single step.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np

from denoised.cli.main import main
from denoised.decoding.method import Method, prefill
from denoised.decoding.reply import Draft, Reply
from denoised.models.description import FAMILIES
from denoised.steps.arrays import every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment


class BlockDecoder:
    def __init__(self, task, block, prefilled):
        self.reply = Reply(task)
        self._task, self._block, self._prefilled = task, block, prefilled

    def steps(self):
        task, block = self._task, self._block
        while not self.reply.finish:
            known = np.concatenate([task.prompt, self.reply.tokens]).astype(np.int32)
            start = len(known) // block * block
            yield from prefill(known[:start], self._prefilled, task.traits.step_rows, block)
            self._prefilled, given = start, known[start:]
            tokens = np.full(block, task.traits.mask_token, np.int32)
            tokens[: len(given)] = given
            masks = every_row(block)[len(given) :]
            segment = Segment(
                tokens=tokens,
                start=start,
                kv_length=start + block,
                attention=Attention.CANVAS,
                outputs=masks,
                sampling=SampleSpec(),
            )
            output = yield segment
            self.reply.extend(output.samples.best)

    def draft(self):
        return Draft([], [], [])


@dataclass(frozen=True)
class BlockCausal(Method):
    block_length: int = 32

    uses_mask_token, has_narrow_steps = True, False
    usual_context, default_limit = 1024, 64
    prefix_unit = growth_unit = property(lambda self: self.block_length)

    def step_rows(self, prefill_chunk):
        return max(prefill_chunk, self.block_length)

    def largest_step(self, tokens, step_rows):
        every = every_row(min(tokens, step_rows))
        return Segment(
            tokens=every,
            start=tokens - len(every),
            kv_length=tokens,
            attention=Attention.CANVAS,
            outputs=every,
        )

    def check_steps(self, text, outputs, mask_token):
        return [
            Segment(
                tokens=text,
                start=0,
                kv_length=len(text),
                attention=Attention.CANVAS,
                outputs=every_row(outputs),
            )
        ] * 2

    def decoder(self, task, setup):
        return BlockDecoder(task, self.block_length, setup.prefilled)


if __name__ in ("__main__", "__mp_main__"):  # the second is the engine's process
    FAMILIES["llada"] = replace(FAMILIES["llada"], method=BlockCausal())
if __name__ == "__main__":
    sys.exit(main())
