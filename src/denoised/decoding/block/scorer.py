"""A block model predicts the blanks of one block in each step."""

from denoised.decoding.scorer import Cloze, Scorer
from denoised.steps.arrays import rounded_down
from denoised.steps.segment import Attention, Segment


class BlockScorer(Scorer):
    def fill(self, cloze: Cloze) -> list[Segment]:
        block_length = self.task.parameters.block_length
        blanks = cloze.blanks
        start = rounded_down(int(blanks[0]), block_length)
        end = start + block_length
        tokens = cloze.padded(end, self.task.traits.mask_token)
        known = rounded_down(self.keep(tokens[:start]), block_length)
        step = Segment(
            tokens=tokens[start:],
            start=start,
            kv_length=end,
            attention=Attention.BLOCK,
            outputs=blanks[blanks < end] - start,
        )
        return [*self.task.prefill(tokens[:start], known), step]
