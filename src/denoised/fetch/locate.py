"""Finds the file that the model options name, and downloads or builds it if needed."""

from pathlib import Path

from denoised.errors import StartupError
from denoised.fetch.catalogue import SHORT_NAMES, resolve
from denoised.settings.model import ModelOptions


def locate(options: ModelOptions, headers_into: Path | None = None) -> Path:
    """Returns the model's path. With `headers_into`, only headers are downloaded, to there."""
    # Importing the hub's client takes longer than loading a small model, so it is done late.
    if options.hf_repo:
        return _from_hub(options.hf_repo, headers_into, options.hf_file)
    if options.model is None:
        from denoised.fetch.starter import starter_path

        return starter_path()
    if str(options.model).partition(":")[0].lower() in SHORT_NAMES and not options.model.exists():
        return _from_hub(str(options.model), headers_into)
    return options.model


def _from_hub(name: str, headers_into: Path | None, file: str | None = None) -> Path:
    from denoised.fetch.hub import download_gguf

    repository, quant = resolve(name)
    if "/" not in repository:
        raise StartupError(
            f"-hf takes OWNER/REPO[:QUANT] or a short name, not {name!r}; "
            f"the short names are {', '.join(SHORT_NAMES)}"
        )
    return download_gguf(repository, file or quant, headers_into)
