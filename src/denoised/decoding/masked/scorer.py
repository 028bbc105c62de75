"""A masked model predicts all blanks in one full pass. No K/V outlasts it."""

from denoised.decoding.scorer import Cloze, Scorer
from denoised.steps.segment import Attention, Segment

TAIL = 8  # tokens of padding after the text; a model expects a text to end with its sequence


class MaskedScorer(Scorer):
    def fill(self, cloze: Cloze) -> list[Segment]:
        traits = self.task.traits
        tokens = cloze.padded(len(cloze.tokens) + TAIL, traits.mask_token)
        step = Segment(
            tokens=tokens,
            start=0,
            kv_length=len(tokens),
            attention=Attention.BIDIRECTIONAL,
            outputs=cloze.blanks - traits.shift,
        )
        return [step]
