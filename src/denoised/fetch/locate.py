"""Finds the file that the model options name, and downloads or builds it if needed."""

from pathlib import Path

import structlog

from denoised.errors import StartupError
from denoised.fetch.catalogue import MASKED_STARTER, SHORT_NAMES, resolve
from denoised.settings import Settings
from denoised.settings.flags import flag

log = structlog.get_logger()

_FOR_MASKED_MODELS = (
    "diffusion_steps", "ranking", "guidance_scale", "confidence_factor", "dual_cache",
    "window_length", "vicinity_refresh", "short_tail", "tail_length", "early_stop", "shift_logits",
)  # fmt: skip


def locate(options: Settings, headers_into: Path | None = None) -> Path:
    """Returns the model's path. With `headers_into`, only headers are downloaded, to there."""
    # Importing the hub's client takes longer than loading a small model, so it is done late.
    named = options.hf_repo or options.model
    if not named or (
        str(named) == MASKED_STARTER and not (options.model and options.model.exists())
    ):
        from denoised.fetch.starter import masked_starter_path, starter_path

        return masked_starter_path() if named or _needs_a_masked_model(options) else starter_path()
    if options.hf_repo or not options.model:
        return _from_hub(str(named), headers_into, options.hf_file)
    if str(options.model).partition(":")[0].lower() in SHORT_NAMES and not options.model.exists():
        return _from_hub(str(options.model), headers_into)
    return options.model


def _needs_a_masked_model(options: Settings) -> bool:
    given = [flag(name) for name in _FOR_MASKED_MODELS if getattr(options, name) is not None]
    if given := given + ["--backend llama"] * (options.backend == "llama"):
        log.info(
            f"no model was named and {given[0]} is for masked models, "
            f"so the starter is {MASKED_STARTER}"
        )
    return bool(given)


def _from_hub(name: str, headers_into: Path | None, file: str | None = None) -> Path:
    from denoised.fetch.hub import download_gguf

    repository, quant = resolve(name)
    if "/" not in repository:
        raise StartupError(
            f"-hf takes OWNER/REPO[:QUANT] or a short name, not {name!r}; "
            f"the short names are {', '.join([*SHORT_NAMES, MASKED_STARTER])}"
        )
    return download_gguf(repository, file or quant, headers_into)
