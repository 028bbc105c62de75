"""Finds the file that the model options name, and downloads or builds it if needed.

Importing the hub's client takes longer than loading a small model, so it is imported late.
"""

from pathlib import Path

from denoised.errors import StartupError
from denoised.fetch.catalogue import MASKED_STARTER, SHORT_NAMES, resolve
from denoised.fetch.options import FetchOptions
from denoised.settings import Settings


def locate(settings: Settings, options: FetchOptions | None = None) -> Path:
    options = options or FetchOptions()
    if settings.hf_repo:
        return _by_name(settings.hf_repo, settings.hf_file, options)
    if not settings.model:
        return _starter(settings, options)
    name = str(settings.model)
    is_short_name = name == MASKED_STARTER or name.partition(":")[0].lower() in SHORT_NAMES
    if is_short_name and not settings.model.exists():
        return _by_name(name, None, options)
    return settings.model


def _starter(settings: Settings, options: FetchOptions) -> Path:
    if settings.backend == "llama":
        raise StartupError(
            "--backend llama runs only masked models, and the starter is not one; "
            f"name a masked model, such as -m {MASKED_STARTER}"
        )
    from denoised.fetch.starter import starter_path

    return starter_path(options.progress)


def _by_name(name: str, file: str | None, options: FetchOptions) -> Path:
    if name == MASKED_STARTER:
        from denoised.fetch.starter import masked_starter_path

        return masked_starter_path(options.progress)
    repository, quant = resolve(name)
    if "/" not in repository:
        raise StartupError(
            f"{name!r} is neither OWNER/REPO[:QUANT] nor a short name; "
            f"the short names are {', '.join([*SHORT_NAMES, MASKED_STARTER])}"
        )
    from denoised.fetch.hub import download_gguf

    return download_gguf(repository, file or quant, options)
