"""Finds the file that the model options name, and downloads or builds it if needed.

Importing the hub's client takes longer than loading a small model, so it is imported late.
"""

from pathlib import Path

from denoised.errors import StartupError
from denoised.fetch.catalogue import MASKED_STARTER, SHORT_NAMES, resolve
from denoised.settings import Settings


def locate(settings: Settings, headers_into: Path | None = None) -> Path:
    """Returns the model's path. With `headers_into`, only headers are downloaded, to there."""
    if settings.hf_repo:
        return _by_name(settings.hf_repo, settings.hf_file, headers_into)
    if not settings.model:
        return _starter(settings)
    name = str(settings.model)
    is_short_name = name == MASKED_STARTER or name.partition(":")[0].lower() in SHORT_NAMES
    if is_short_name and not settings.model.exists():
        return _by_name(name, None, headers_into)
    return settings.model


def _starter(settings: Settings) -> Path:
    if settings.backend == "llama":
        raise StartupError(
            "--backend llama runs only masked models, and the starter is not one; "
            f"name a masked model, such as -m {MASKED_STARTER}"
        )
    from denoised.fetch.starter import starter_path

    return starter_path()


def _by_name(name: str, file: str | None, headers_into: Path | None) -> Path:
    if name == MASKED_STARTER:
        from denoised.fetch.starter import masked_starter_path

        return masked_starter_path()
    repository, quant = resolve(name)
    if "/" not in repository:
        raise StartupError(
            f"-hf takes OWNER/REPO[:QUANT] or a short name, not {name!r}; "
            f"the short names are {', '.join([*SHORT_NAMES, MASKED_STARTER])}"
        )
    from denoised.fetch.hub import download_gguf

    return download_gguf(repository, file or quant, headers_into)
