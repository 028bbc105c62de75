"""The parameters of masked diffusion."""

from dataclasses import dataclass
from typing import Literal

Ranking = Literal["confidence", "origin", "maskgit_plus", "topk_margin", "entropy"]


@dataclass(frozen=True, kw_only=True)
class MaskedParams:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    ranking: Ranking = "confidence"
    schedule: Literal["even", "dream"] = "even"
    diffusion_steps: int = 0  # 0 is one for each slot
    guidance_scale: float = 0.0
    block_length: int = 0  # 0 is the fast length with a cache or short tail, else the reference's
    reference_block_length: int = 0  # 0 is the whole reply
    fast_block_length: int = 32
    confidence_threshold: float = 0.9
    confidence_factor: float = 0.0
    dual_cache: bool = True
    vicinity_refresh: bool = False
    window_length: int = 0  # 0 is the whole block
    cheap_rows: int = 512  # a step with more rows is compute-bound
    short_tail: bool = True
    tail_length: int = 96
    early_stop: bool = True
    end_needs_full_pass: bool = False  # stale K/V makes the model too sure that the reply ends
