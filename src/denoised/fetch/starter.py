"""The starter models: each is built once into the user's cache, from a base and our adapter."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import structlog
from filelock import FileLock

from denoised.errors import StartupError
from denoised.fetch import smol
from denoised.fetch.catalogue import MASKED_STARTER
from denoised.fetch.download import download, sha256_of
from denoised.fetch.hub_cache import HubCache
from denoised.fetch.progress import Progress
from denoised.host import system

log = structlog.get_logger()

ADAPTER = Path(__file__).with_name("smol-draft.gguf")
MASKED_ADAPTER = Path(__file__).with_name("smol-masked.safetensors")
_RECIPE = b"5"  # bump it when the same adapter would build a different GGUF


def starter_path(progress: Progress | None = None) -> Path:
    return _built("smol-diffusion", ADAPTER, smol.write_speculating, progress)


def masked_starter_path(progress: Progress | None = None) -> Path:
    return _built(MASKED_STARTER, MASKED_ADAPTER, smol.write_masked, progress)


def _built(
    name: str, adapter: Path, write: Callable[[Path, Path, Path], None], progress: Progress | None
) -> Path:
    digest = hashlib.sha256(_RECIPE + adapter.read_bytes()).hexdigest()[:12]
    path = system.cache_folder() / f"{name}-{digest}-Q8_0.gguf"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("starter.lock")):
            if not path.exists():
                _build(path, lambda unfinished: write(unfinished, base_folder(progress), adapter))
    except OSError as error:
        raise StartupError(
            f"cannot build the starter model in {path.parent}: {system.reason(error)}; "
            "set XDG_CACHE_HOME to a folder with 160 MB free"
        ) from None
    return path


def base_folder(progress: Progress | None = None) -> Path:
    cache = HubCache(smol.BASE_MODEL)
    folder = download(cache, smol.BASE_COMMIT, list(smol.BASE_FILES), progress or Progress())
    for name, sha256 in smol.BASE_FILES.items():
        path = folder / name
        if sha256_of(path) != sha256:
            raise StartupError(
                f"{smol.BASE_MODEL}'s {name} is not the file that the starter was trained on; "
                f"delete {path.resolve()} to download it again"
            )
    return folder


def _build(path: Path, write: Callable[[Path], None]) -> None:
    log.info(
        f"building the starter model from {smol.BASE_MODEL} (a 270 MB download); "
        "this happens only once"
    )
    unfinished = path.with_name("starter.partial")  # the next build overwrites one left behind
    try:
        write(unfinished)
        unfinished.replace(path)
    except OSError as error:
        # NumPy does not say why a write fell short. Another write raises the real error.
        if not error.errno:
            with unfinished.open("ab") as file:
                file.write(bytes(1 << 20))
        raise
    finally:
        with suppress(OSError):
            unfinished.unlink()  # or it would keep the disk full
