"""A canvas model predicts all blanks in the first step of a short canvas, as vLLM has it do."""

import zlib

import numpy as np

from denoised.decoding.scorer import Cloze, Scorer
from denoised.steps.arrays import rounded_up
from denoised.steps.segment import Attention, Segment

_CANVAS_MULTIPLE = 16


class CanvasScorer(Scorer):
    _furthest = 0  # the position that steps have written up to

    def fill(self, cloze: Cloze) -> list[Segment]:
        task = self.task
        start = cloze.reply_start
        prompt = cloze.tokens[:start]
        known = self.keep(prompt)
        if self._furthest - known > task.traits.step_rows:
            # The sliding layers have overwritten what the next position attends to.
            known = 0
            self._furthest = 0
        # The canvas ends with padding, without which less probability falls on the labels.
        length = rounded_up(len(cloze.tokens) - start + 1, _CANVAS_MULTIPLE)
        end = start + min(length, task.parameters.canvas_length)
        self._furthest = max(self._furthest, end)
        # The noise depends on the prompt, so that a repeated question gets the same answer.
        rng = np.random.default_rng([zlib.crc32(prompt.tobytes()), task.seed])
        noise = rng.integers(0, task.traits.vocabulary_size, end, np.int32)
        step = Segment(
            tokens=cloze.padded(end, noise)[start:],
            start=start,
            kv_length=end,
            attention=Attention.CANVAS,
            outputs=cloze.blanks - start,
        )
        return [*task.prefill(prompt, known), step]
