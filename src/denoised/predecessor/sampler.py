"""The sampling settings that records and `/props` show for every model."""

from dataclasses import dataclass, fields

from denoised.decoding.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class SamplerFacts:
    """A method that lacks one of these parameters shows its default."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    diffusion_steps: int = 0
    canvas_steps: int = 0
    canvas_length: int = 0

    @classmethod
    def of(cls, parameters: Parameters) -> "SamplerFacts":
        names = {field.name for field in fields(cls)}
        return cls(**parameters.model_dump(include=names, exclude_none=True))
