"""The starter models: each is built once into the user's cache, from a base and our adapter."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import structlog

from denoised.errors import StartupError
from denoised.fetch import smol
from denoised.fetch.building import built_once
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

    def build(unfinished: Path) -> None:
        log.info(
            f"building the starter model from {smol.BASE_MODEL} (a 270 MB download); "
            "this happens only once"
        )
        write(unfinished, base_folder(progress), adapter)

    return built_once(path, build, what="the starter model", size="160 MB")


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
