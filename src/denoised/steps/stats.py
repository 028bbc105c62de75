"""What steps cost, and what one reply's steps took."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepCost:
    """The time that one sequence adds to the engine's work with a step. Only the ratios matter."""

    fixed: float  # its share of reading the weights, and reading its own keys
    row: float
    adapter: float  # if the draft adapter applies to any row

    def of(self, rows: int) -> float:
        return self.fixed + self.row * rows


@dataclass(kw_only=True)
class StepStats:
    """The steps of one reply, and where their time went."""

    steps: int = 0
    blocks: int = 0
    retries: int = 0
    accepted_prediction: int = 0
    positions: int = 0  # after the prompt that were denoised, padding included
    batch_sizes: int = 0  # summed over the steps
    context_seconds: float = 0.0
    prefill_seconds: float = 0.0
    denoising_seconds: float = 0.0

    @property
    def batch_size(self) -> float:
        return self.batch_sizes / max(self.steps, 1)

    def __add__(self, other: "StepStats") -> "StepStats":
        return StepStats(
            **{name: value + getattr(other, name) for name, value in vars(self).items()}
        )
