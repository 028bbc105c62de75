"""The parameters of block diffusion. Those that a user may set are named as their options."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BlockParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    block_length: int = 32
    block_steps: int = 0  # 0 is one for each token
    confidence_threshold: float = 0.9
    edit_threshold: float = 1.0
    edit_tokens: tuple[int, ...] = ()  # one that deletes its slot, and one that inserts a mask
    # A causal model's blocks start where its reply does. Any other's are counted from position 0,
    # and its prompt is block-causal.
    causal: bool = False
    seeded: bool = False  # a causal pass gives each block its first token
    self_speculation: bool = False
    draft_length: int | None = None

    @property
    def edits(self) -> bool:
        return self.edit_threshold < 1
