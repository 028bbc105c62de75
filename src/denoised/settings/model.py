"""Which model to serve, and how to talk to it."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from denoised.settings.decoding import MOST_TOKENS
from denoised.settings.option import Also, Options


class ModelOptions(Options):
    """Model"""

    model: Annotated[Path | None, Also("-m", metavar="FILE")] = None
    """A GGUF file, or any part of a split one. With no model named, the starter is served."""
    hf_repo: Annotated[str | None, Also("-hf", metavar="REPO[:QUANT]")] = None
    """A repository on the Hugging Face hub, or a short name such as `diffusiongemma`."""
    chat_template_file: Annotated[Path | None, Also(metavar="FILE")] = None
    """A Jinja template to use in place of the model's own."""
    mask_token: Annotated[int | None, Field(ge=0)] = None
    """The id of the mask token, for a conversion that has it wrong."""
    shift_logits: bool | None = None
    """Whether a row predicts the slot after it, for a conversion that has it wrong."""
    max_tokens: Annotated[int | None, Also("-n"), Field(le=MOST_TOKENS)] = None
    """The output limit of a request that sets none. Unset is 256."""
