"""The parameters of canvas diffusion."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CanvasParams:
    canvas_length: int = 256
    canvas_steps: int = 48
    canvas_t_max: float = 0.8
    canvas_t_min: float = 0.4
    canvas_entropy_bound: float = 0.1
    canvas_stability: int = 1
    canvas_confidence: float = 0.005
