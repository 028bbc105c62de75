"""Files from the Hugging Face hub, or from its cache when the hub cannot be reached."""

import re
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import structlog
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from denoised.errors import StartupError

log = structlog.get_logger()

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_TIMEOUT_SECONDS = 15
_HEADER_BYTES = 32 << 20  # twice the header of a model with a vocabulary of 262,144
_PART = re.compile(r"-\d{5}-of-\d{5}$")
_HELPER = re.compile(r"mmproj|imat(rix)?$|(^|/)imatrix[^/]*$", re.IGNORECASE)
_IMATRIX_NOTE = re.compile(r"(Q\d\w*?)[._-]imat(rix)?$", re.IGNORECASE)


def download_gguf(repository: str, quant: str | None, headers_into: Path | None = None) -> Path:
    """Fetches every part of one quantisation or named file, and returns the first."""
    try:
        # Not list_repo_files, which retries for half a minute when the machine is offline.
        files = hub.HfApi().model_info(repository, timeout=_TIMEOUT_SECONDS).siblings or []
    except Exception as error:  # the client's own errors, and those of whichever HTTP library
        if cached := _cached_gguf(repository, quant):
            log.info(f"using the cached copy of {repository}: {_reason(error)}")
            return cached
        raise _failure(repository, error) from None
    names = [file.rfilename for file in files]
    chosen = _choose(names, quant)
    if not chosen:
        raise _no_such_file(repository, quant, names)
    if headers_into:
        return min(_header(repository, name, headers_into) for name in chosen)
    return min(download(repository, name) for name in chosen)


def download(repository: str, name: str) -> Path:
    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:
        raise _failure(repository, error) from None


def _header(repository: str, name: str, folder: Path) -> Path:
    """Downloads only a GGUF's header, into a sparse file of the full size."""
    path = folder / Path(name).name
    url = hub.hf_hub_url(repository, name)
    options: dict[str, Any] = {
        "headers": build_hf_headers() | {"Accept-Encoding": "identity"},
        "follow_redirects": True,
        "timeout": _TIMEOUT_SECONDS,
    }
    try:
        with hub.get_session().stream("GET", url, **options) as reply, path.open("wb") as file:
            for chunk in reply.raise_for_status().iter_bytes():
                file.write(chunk)
                if file.tell() >= _HEADER_BYTES:
                    file.truncate(int(reply.headers["content-length"]))
                    break
    except Exception as error:
        raise _failure(repository, error) from None
    return path


def _weights(names: list[str]) -> list[str]:
    """Returns the GGUF files, except vision projectors and importance matrices."""
    files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted(name for name in files if not _HELPER.search(_label(_stem(name))))


def _stem(name: str) -> str:
    """Returns a file's name without `.gguf`, and without its number as one of several parts."""
    return _PART.sub("", name[: -len(".gguf")])


def _label(stem: str) -> str:
    """Strips an `-imat` or `-imatrix` suffix that follows the quant's name."""
    return _IMATRIX_NOTE.sub(r"\1", stem)


def _choose(names: list[str], quant: str | None) -> list[str]:
    """Returns the parts of the model that `quant` names, which may be a file's name."""
    models: dict[str, list[str]] = {}
    for name in _weights(names):
        models.setdefault(_stem(name), []).append(name)
    if quant and quant.lower().endswith(".gguf"):
        return models.get(_stem(quant), [])
    wanted_quants = (quant,) if quant else _DEFAULT_QUANTS
    for wanted in wanted_quants:
        pattern = re.compile(rf"(^|[./_-]){re.escape(wanted)}$", re.IGNORECASE)
        matching = [stem for stem in models if pattern.search(stem) or pattern.search(_label(stem))]
        if matching:
            return models[min(matching, key=len)]  # "Q4_K_M", not "UD-Q4_K_M"
    if len(models) == 1 and not quant:
        return next(iter(models.values()))
    return []


def _cached_gguf(repository: str, quant: str | None) -> Path | None:
    try:
        repositories = hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    except errors.CacheNotFound:
        return None
    revisions: list[hub.CachedRevisionInfo] = []
    for cached in repositories:
        if cached.repo_id == repository:
            revisions += cached.revisions
    revisions.sort(key=lambda revision: revision.last_modified, reverse=True)
    for revision in revisions:
        folder = revision.snapshot_path
        names = [file.file_path.relative_to(folder).as_posix() for file in revision.files]
        if chosen := _choose(names, quant):
            return folder / chosen[0]
    return None


def _reason(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def _no_such_file(repository: str, quant: str | None, names: list[str]) -> StartupError:
    offered = sorted({re.split(r"[.-]", _label(_stem(name)))[-1] for name in _weights(names)})
    if offered:
        advice = f"choose one of its quantisations with -hf REPO:QUANT: {', '.join(offered)}"
    else:
        advice = "use a repository of GGUF conversions"
    return StartupError(f"{repository} has no {quant or _DEFAULT_QUANTS[0]} GGUF file; {advice}")


def _failure(repository: str, error: Exception) -> StartupError:
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return StartupError(
            f"Hugging Face has no repository {repository} that you may read; "
            "check the name, or set HF_TOKEN if it is private or gated"
        )
    return StartupError(
        f"cannot download {repository} ({_reason(error)}); "
        "check the network and the disk, or give a local file with -m"
    )
