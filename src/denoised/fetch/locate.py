"""Finds the file that the model options name, and downloads or builds it if needed.

Importing the hub's client takes longer than loading a small model, so it is imported late.
"""

from pathlib import Path

from denoised.errors import StartupError
from denoised.fetch.catalogue import MASKED_STARTER, SHORT_NAMES, resolve
from denoised.fetch.options import FetchOptions
from denoised.host import system
from denoised.models.description import Description
from denoised.models.vision import projector_for
from denoised.settings import Settings


def locate(settings: Settings, options: FetchOptions | None = None) -> Path:
    options = options or FetchOptions()
    if name := _hub_name(settings):
        return _by_name(name, settings.hf_file if settings.hf_repo else None, options)
    return settings.model or _starter(settings, options)


def with_projector(settings: Settings, model: Description, options: FetchOptions) -> Settings:
    """Returns settings whose `mmproj` is a file that suits the model, or None."""
    if settings.mmproj and settings.mmproj_from:
        raise StartupError("--mmproj and --mmproj-from both name a projector; give one of them")
    if not settings.mmproj_auto:
        return settings.model_copy(update={"mmproj": None})
    if settings.mmproj_from:
        from denoised.fetch.projectors import build_projector

        built = build_projector(settings.mmproj_from, options)
        settings = settings.model_copy(update={"mmproj": built})
    if settings.mmproj:
        projector_for(model, settings)
        return settings
    name = _hub_name(settings)
    if not name or not model.shape(settings).has_prefill:
        return settings
    from denoised.fetch.projectors import download_projector

    repository, _ = resolve(name)
    found = settings.model_copy(update={"mmproj": download_projector(repository, options)})
    try:
        projector_for(model, found)
    except StartupError as error:  # nobody asked for this one, so the model is served without it
        system.warn_once(f"the model will read text only: {error}")
        return settings
    return found


def _hub_name(settings: Settings) -> str | None:
    if settings.hf_repo or not settings.model:
        return settings.hf_repo
    name = str(settings.model)
    is_short_name = name == MASKED_STARTER or name.partition(":")[0].lower() in SHORT_NAMES
    return name if is_short_name and not settings.model.exists() else None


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
