"""A model with a causal pass scores a whole chunk of tokens in each step."""

from denoised.decoding.scorer import Cloze, Scorer
from denoised.steps.arrays import Ints, every_row
from denoised.steps.segment import Attention, Segment


class CausalScorer(Scorer):
    def fill(self, cloze: Cloze) -> list[Segment]:
        blank = int(cloze.blanks[0])
        return self._predict(cloze.tokens[:blank], blank)

    def score(self, tokens: Ints, first: int) -> list[Segment]:
        end = min(first + self.task.prefill_rows, len(tokens))
        return self._predict(tokens[: end - 1], first)

    def _predict(self, tokens: Ints, first: int) -> list[Segment]:
        """Has an output for each position from `first` to the one after these tokens."""
        known = min(self.keep(tokens), first - 1)
        # Only a prefill reaches the prompt cache. What lies beyond that can share the last step.
        start = max(known, len(self.task.cacheable))
        if start >= first or len(tokens) - start > self.task.prefill_rows:
            start = first - 1
        rows = every_row(len(tokens) - start)
        step = Segment(
            tokens=tokens[start:],
            start=start,
            kv_length=len(tokens),
            attention=Attention.BLOCK,
            outputs=rows[first - 1 - start :],
            last_visible=rows,
        )
        return [*self.task.prefill(tokens[:start], known), step]
