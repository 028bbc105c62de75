"""A canvas model predicts all blanks in the first step of a short canvas, as vLLM has it do."""

import zlib

import numpy as np

from denoised.decoding.method import prefill
from denoised.decoding.scorer import Cloze, Predictor
from denoised.steps.arrays import rounded_up
from denoised.steps.segment import Attention, Segment

_CANVAS_MULTIPLE = 16


class CanvasPredictor(Predictor):
    _written = 0  # the furthest position that a step has reached

    def fill(self, cloze: Cloze) -> list[Segment]:
        traits, start = self.task.traits, cloze.reply_start
        known = self.keep(prompt := cloze.tokens[:start])
        if self._written - known > traits.step_rows:  # sliding layers have lost that part by now
            known = self._written = 0
        # The canvas ends with padding, without which less probability falls on the labels.
        length = rounded_up(len(cloze.tokens) - start + 1, _CANVAS_MULTIPLE)
        end = start + min(length, self.task.method.growth_unit)
        # The noise depends on the prompt, so that a repeated question gets the same answer.
        rng = np.random.default_rng([zlib.crc32(prompt.tobytes()), self.task.seed])
        canvas = cloze.padded(end, rng.integers(0, traits.vocabulary_size, end, np.int32))[start:]
        self._written = max(self._written, end)
        step = Segment(
            tokens=canvas,
            start=start,
            kv_length=end,
            attention=Attention.CANVAS,
            outputs=cloze.blanks - start,
        )
        return [*prefill(prompt, known, self.task.prefill_rows), step]
