"""From what the user typed to checked settings."""

from typing import Any

from pydantic import ValidationError

from denoised.errors import StartupError
from denoised.settings import Settings
from denoised.settings.flags import flag


def load_settings(from_flags: dict[str, Any]) -> Settings:
    try:
        settings = Settings(**from_flags)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"][0].lower() + first["msg"][1:]
        raise StartupError(
            f"{flag(str(first['loc'][0]))}: {reason}, not {first['input']!r}"
        ) from None
    if settings.model and settings.hf_repo:
        raise StartupError("-m and -hf both name a model; give one of them")
    return settings
