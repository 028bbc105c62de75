"""The projector, with which a model reads images."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from denoised.settings.option import Also, Options
from denoised.steps.segment import TwoWay


class ImageOptions(Options):
    """Images"""

    mmproj: Annotated[Path | None, Also(flags="-mm")] = None
    """The projector: a GGUF file with the model's vision tower. By default a model from the hub
    uses the one in its repository, if there is one."""
    mmproj_from: Annotated[str | None, Also(metavar="REPO"), Field(pattern=r"^[^/]+/[^/]+$")] = None
    """Build the projector, once, from the vision tensors of this DiffusionGemma checkpoint on the
    hub, such as `google/diffusiongemma-26B-A4B-it`."""
    mmproj_auto: Annotated[bool, Also(off="--no-mmproj")] = True
    """When off, no projector is used, and the model reads text only."""
    mmproj_offload: bool = True
    """Put the projector on the first GPU, and not on the CPU."""
    image_max_tokens: Annotated[int, Field(ge=64, le=1120)] = 280
    """The tokens that an image is scaled to. DiffusionGemma was trained on 70, 140, 280, 560 and
    1120. More can read smaller print."""
    image_attention: TwoWay = "sliding"
    """The layers in which DiffusionGemma's image tokens see each other in both directions.
    `sliding` follows Google's Gemma 4, and `all` follows `transformers`."""
