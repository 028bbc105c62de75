"""The starter model: built once into the user's cache, from its base model and our adapter."""

import hashlib
from contextlib import suppress
from pathlib import Path

import structlog
from filelock import FileLock

from denoised import system
from denoised.errors import StartupError
from denoised.fetch import smol
from denoised.fetch.hub import download

log = structlog.get_logger()

ADAPTER = Path(__file__).with_name("smol-adapter.safetensors")
_RECIPE = b"1"  # bump it when the same adapter would build a different GGUF


def starter_path() -> Path:
    digest = hashlib.sha256(_RECIPE + ADAPTER.read_bytes()).hexdigest()[:12]
    path = system.cache_folder() / f"smol-diffusion-{digest}-Q8_0.gguf"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("starter.lock")):
            if not path.exists():
                _build(path)
    except OSError as error:
        raise StartupError(
            f"cannot build the starter model in {path.parent}: {system.reason(error)}; "
            "set XDG_CACHE_HOME to a folder with 150 MB free"
        ) from None
    return path


def base_folder() -> Path:
    paths = [download(smol.BASE_MODEL, name) for name in smol.BASE_FILES]
    return paths[0].parent


def _build(path: Path) -> None:
    log.info(f"building the starter model, once, from {smol.BASE_MODEL} (a 270 MB download)")
    unfinished = path.with_name("starter.partial")  # the next build overwrites one left behind
    try:
        smol.write_gguf(unfinished, base_folder(), ADAPTER)
        unfinished.replace(path)
    except OSError as error:
        if not error.errno:  # NumPy hides why a write fell short, so we meet the cause ourselves
            with unfinished.open("ab") as file:
                file.write(bytes(1 << 20))
        raise
    finally:
        with suppress(OSError):
            unfinished.unlink()  # or it would keep the disk full
