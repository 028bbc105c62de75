"""The shape of a method's steps, from which memory, contexts and the prompt cache are sized."""

from dataclasses import dataclass

import numpy as np

from denoised.steps.arrays import every_row, rounded_down, rounded_up
from denoised.steps.sampling import SoftEmbeddings
from denoised.steps.segment import Attention, Segment


@dataclass(frozen=True, kw_only=True)
class StepShape:
    attention: Attention  # of the steps that predict tokens
    prefix_unit: int = 1  # a prefill's K/V is exact in blocks of this many tokens
    growth_unit: int = 1  # a reply takes up its context in blocks of this many tokens
    least_rows: int = 1  # that a step must be able to hold
    row_multiple: int = 1  # where the network itself works in blocks
    is_causal: bool = False  # the model has a causal pass that predicts the next token
    soft_embeddings: SoftEmbeddings | None = None  # that each step hands to the next
    longest_form: int | None = None  # the most tokens in the reply of a joint decision

    @property
    def has_prefill(self) -> bool:
        """Under bidirectional attention the prompt sees the reply, so its K/V is never final."""
        return self.attention is not Attention.BIDIRECTIONAL

    @property
    def needs_transposed_table(self) -> bool:
        """Whether self-conditioning is a product with the whole embedding table."""
        return self.soft_embeddings == "all"

    def prefilled_length(self, prompt_length: int) -> int:
        """Returns how many of a prompt's tokens are prefilled once, and never computed again."""
        if self.is_causal:
            return max(prompt_length - 1, 0)  # the last token's row gives the first logits
        return rounded_down(prompt_length, self.prefix_unit)

    def step_rows(self, prefill_chunk: int) -> int:
        """Returns the most rows that one request has in a step, or 0 for its whole sequence."""
        if not self.has_prefill:
            return 0
        return rounded_up(max(prefill_chunk, self.least_rows), self.row_multiple)

    def largest_step(self, tokens: int, step_rows: int) -> Segment:
        """Returns the step that needs the most memory, in a context of this many tokens."""
        rows = min(tokens, step_rows) if self.has_prefill else tokens
        rows = rounded_up(rows, self.row_multiple)
        end = max(tokens, rows)
        return Segment(
            tokens=np.zeros(rows, np.int32),
            start=end - rows,
            kv_length=end,
            attention=self.attention,
            outputs=every_row(rows),
            conditioned=self.soft_embeddings is not None,
            draft_rows=1 if self.attention is Attention.BLOCK else 0,
        )
