"""The parameters of canvas diffusion. They follow DiffusionGemma's sampler in `transformers`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field

from denoised.decoding.parameters import Parameters, Preset, refusal
from denoised.decoding.shape import StepShape
from denoised.steps.sampling import SoftEmbeddings
from denoised.steps.segment import Attention


class CanvasParameters(Parameters):
    file_keys: ClassVar[Mapping[str, str]] = {
        "canvas_length": "diffusion.canvas_length",
        "canvas_steps": "diffusion.eb_max_steps",
        "canvas_t_min": "diffusion.eb_t_min",
        "canvas_t_max": "diffusion.eb_t_max",
        "canvas_entropy_bound": "diffusion.eb_entropy_bound",
        "canvas_stability": "diffusion.eb_stability_threshold",
        "canvas_confidence": "diffusion.eb_confidence_threshold",
    }

    canvas_length: Annotated[int, Field(ge=1, le=4096)] = 256
    """Canvas models: the number of tokens in a canvas, the part of the reply that is denoised
    together. The default is the GGUF file's value, 256."""
    canvas_steps: Annotated[int, Field(ge=1, le=1024)] = 48
    """Canvas models: the most denoising steps for one canvas. The default is 48."""
    canvas_t_max: Annotated[float, Field(ge=0.01, le=10)] = 0.8
    """Canvas models: the temperature of a canvas's first step. The default is 0.8."""
    canvas_t_min: Annotated[float, Field(ge=0, le=10)] = 0.4
    """Canvas models: the temperature falls from `--canvas-t-max` towards this value over a canvas's
    steps. The default is 0.4."""
    canvas_entropy_bound: Annotated[float, Field(ge=0, le=1e6)] = 0.1
    """Canvas models: each step keeps its most confident tokens until their entropies add up to
    this, and turns the rest back into noise. The default is 0.1."""
    canvas_stability: Annotated[int, Field(ge=0, le=1024)] = 1
    """Canvas models: a canvas finishes early once its likeliest tokens have not changed for this
    many steps, if `--canvas-confidence` is also met. The default is 1."""
    canvas_confidence: Annotated[float, Field(ge=0, le=100)] = 0.005
    """Canvas models: a canvas finishes early once its mean entropy is below this, if
    `--canvas-stability` is also met. The default is 0.005."""

    # A sum over the whole vocabulary costs as much as the logits do. On a small trained model, the
    # sum over the likeliest tokens is within 0.001 of it.
    soft_embeddings: SoftEmbeddings = "likeliest"
    short_canvas: bool = True  # a canvas is no longer than the output limit needs

    @property
    def shape(self) -> StepShape:
        return StepShape(
            attention=Attention.CANVAS,
            growth_unit=self.canvas_length,
            least_rows=self.canvas_length,
            soft_embeddings=self.soft_embeddings,
            longest_form=self.canvas_length - 2,  # the end of the turn and some padding follow
        )

    def with_preset(self, preset: Preset) -> Self:
        if preset == "exact":
            return self.changed(soft_embeddings="all", short_canvas=False)
        return self.changed(soft_embeddings="likeliest", short_canvas=True)

    def check(self, step_rows: int) -> None:
        if self.canvas_t_min > self.canvas_t_max:
            raise refusal("canvas_t_min", f"{self.canvas_t_min:g} is above canvas_t_max")
        if self.canvas_length > step_rows:
            reason = f"this server takes at most {step_rows}, not {self.canvas_length}"
            raise refusal("canvas_length", reason)

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        if suffix and self.canvas_length == 1:
            raise refusal("suffix", "a canvas of one token cannot show it")
        return self.canvas_length if may_be_cut else 0  # a suffix lies inside the canvas
