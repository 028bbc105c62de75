"""A block model predicts with its causal pass if it has one, and otherwise a block at a time."""

from denoised.decoding.method import prefill
from denoised.decoding.scorer import Cloze, Predictor
from denoised.steps.arrays import Ints, every_row
from denoised.steps.segment import Attention, Segment


class CausalPredictor(Predictor):
    def fill(self, cloze: Cloze) -> list[Segment]:
        blank = int(cloze.blanks[0])
        return self._predict(cloze.tokens[:blank], blank)

    def score(self, tokens: Ints, first: int) -> list[Segment]:
        end = min(first + self.task.prefill_rows, len(tokens))
        return self._predict(tokens[: end - 1], first)

    def _predict(self, tokens: Ints, first: int) -> list[Segment]:
        """Has an output for each position from `first` to the one after these tokens."""
        step_rows, known = self.task.prefill_rows, min(self.keep(tokens), first - 1)
        # Only a prefill reaches the prompt cache. What lies beyond that can share the last step.
        start = max(known, len(self.task.cacheable))
        start = start if start < first and len(tokens) - start <= step_rows else first - 1
        rows = every_row(len(tokens) - start)
        step = Segment(
            tokens=tokens[start:],
            start=start,
            kv_length=len(tokens),
            attention=Attention.BLOCK,
            outputs=rows[first - 1 - start :],
            last_visible=rows,
        )
        return [*prefill(tokens[:start], known, step_rows), step]


class BlockPredictor(Predictor):
    def fill(self, cloze: Cloze) -> list[Segment]:
        traits, length, blanks = self.task.traits, self.task.method.prefix_unit, cloze.blanks
        start = int(blanks[0]) // length * length
        tokens = cloze.padded(end := start + length, traits.mask_token)
        known = self.keep(tokens[:start]) // length * length
        step = Segment(
            tokens=tokens[start:],
            start=start,
            kv_length=end,
            attention=Attention.BLOCK,
            outputs=blanks[blanks < end] - start,
        )
        return [*prefill(tokens[:start], known, self.task.prefill_rows, length), step]
