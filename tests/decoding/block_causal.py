"""A toy method that the package knows nothing of. As a program, it is `denoised` with that method.

The prompt is prefilled block-causally. Each block of masks is then filled in a single step.
"""

import sys
from dataclasses import replace

import numpy as np

from denoised.cli.main import main
from denoised.decoding.method import Method, ModelFacts
from denoised.decoding.parameters import Parameters
from denoised.decoding.reply import NO_PREVIEW
from denoised.decoding.shape import StepShape
from denoised.models.description import FAMILIES
from denoised.steps.arrays import every_row, rounded_down
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment


class ToyParameters(Parameters):
    block_length: int = 32
    """The number of tokens that one step writes."""

    @property
    def shape(self):
        block = self.block_length
        return StepShape(
            attention=Attention.CANVAS, prefix_unit=block, growth_unit=block, least_rows=block
        )


class ToyDecoder:
    def __init__(self, task, setup):
        self.reply = task.new_reply()
        self._task = task
        self._prefilled = setup.prefilled

    def steps(self):
        task = self._task
        block = task.parameters.block_length
        while not self.reply.finish:
            known = task.prompt.extended(self.reply.tokens).tokens
            start = rounded_down(len(known), block)
            yield from task.prefill(known[:start], self._prefilled)
            self._prefilled = start
            given = known[start:]
            tokens = np.full(block, task.traits.mask_token, np.int32)
            tokens[: len(given)] = given
            output = yield Segment(
                tokens=tokens,
                start=start,
                kv_length=start + block,
                attention=Attention.CANVAS,
                outputs=every_row(block)[len(given) :],
                sampling=SampleSpec(),
            )
            self.reply.extend(output.samples.best.tolist())

    def preview(self):
        return NO_PREVIEW


def block_causal(**parameters):
    facts = ModelFacts(uses_mask_token=True, has_narrow_steps=False, usual_context=1024)
    return Method(facts=facts, parameters=ToyParameters(**parameters), decoder=ToyDecoder)


if __name__ in ("__main__", "__mp_main__"):  # the second is the engine's process
    FAMILIES["llada"] = replace(FAMILIES["llada"], method=block_causal())
if __name__ == "__main__":
    sys.exit(main())
