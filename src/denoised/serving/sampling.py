"""The sampler that a set of options asks for."""

from denoised.decoding.task import CanvasSampler, Sampler
from denoised.errors import InvalidRequest
from denoised.settings.decoding import DecodingOptions


def canvas_length_of(sampler: Sampler) -> int:
    """0 for a masked model."""
    return sampler.canvas_length if isinstance(sampler, CanvasSampler) else 0


def configured(sampler: Sampler, options: DecodingOptions, step_rows: int) -> Sampler:
    sampler = options.applied_to(sampler)
    if not isinstance(sampler, CanvasSampler):
        return sampler
    if sampler.canvas_t_min > sampler.canvas_t_max:
        raise InvalidRequest(
            f"canvas_t_min: {sampler.canvas_t_min:g} is above canvas_t_max",
            param="canvas_t_min",
        )
    if sampler.canvas_length > step_rows:
        raise InvalidRequest(
            f"canvas_length: this server takes at most {step_rows}, not {sampler.canvas_length}",
            param="canvas_length",
        )
    return sampler
