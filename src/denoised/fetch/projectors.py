"""Finds a model's projector on the hub: in the model's own repository, or in its checkpoint."""

import json
from itertools import chain
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
import structlog

from denoised.errors import StartupError
from denoised.fetch import quants
from denoised.fetch.building import built_once
from denoised.fetch.download import TIMEOUT_SECONDS, download, failure, reason
from denoised.fetch.gemma_projector import PREFIXES, write_projector
from denoised.fetch.hub import download_header
from denoised.fetch.hub_cache import HubCache
from denoised.fetch.options import FetchOptions
from denoised.host import system
from denoised.models.checkpoints import read_safetensors

log = structlog.get_logger()

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_WHOLE_CHECKPOINT = "model.safetensors"


def download_projector(repository: str, options: FetchOptions) -> Path | None:
    """Returns the projector that lies beside a repository's models, if it has one."""
    cache = HubCache(repository)
    is_known, pinned = cache.pinned_projector()
    if is_known and not options.update:
        return pinned
    try:
        commit, names = _listing(repository)
    except Exception as error:  # the client's own errors, and those of whichever HTTP library
        if options.update:
            raise failure(cache, error) from None
        log.info(f"cannot look for a projector in {repository}: {reason(error)}")
        return None
    name = quants.choose_projector(names)
    path = None
    if name:
        commit = (not options.update and cache.commit_with([name])) or commit
        if options.headers_into and not (cache.snapshot(commit) / name).is_file():
            return download_header(cache, name, options.headers_into)
        path = download(cache, commit, [name], options.progress) / name
    cache.pin_projector(path)
    return path


def build_projector(repository: str, options: FetchOptions) -> Path:
    """Returns the projector that is made of a checkpoint's vision tensors, and makes it once."""
    path = system.cache_folder() / f"mmproj-{quote(repository.replace('/', '--'))}-F16.gguf"
    if options.headers_into and not path.exists():
        raise StartupError(
            "--mmproj-from: a projector can be planned for only once it is built; "
            "run denoised pull with the same options first"
        )

    def write(unfinished: Path) -> None:
        log.info(f"building a projector from {repository}; this happens only once")
        try:
            _convert(repository, unfinished, options)
        except (KeyError, TypeError, ValueError) as error:
            raise StartupError(
                f"--mmproj-from: {repository} is not a DiffusionGemma checkpoint ({error!r})"
            ) from None

    return built_once(path, write, what="the projector", size="1.2 GB", again=options.update)


def _convert(repository: str, target: Path, options: FetchOptions) -> None:
    cache = HubCache(repository)
    try:
        commit, names = _listing(repository)
    except Exception as error:
        raise failure(cache, error) from None
    if _CONFIG not in names or not {_INDEX, _WHOLE_CHECKPOINT} & set(names):
        raise ValueError(f"it has no {_CONFIG}, or no safetensors")
    folder = download(cache, commit, sorted({_CONFIG, _INDEX} & set(names)), options.progress)
    config = json.loads((folder / _CONFIG).read_bytes())
    if config["model_type"] != "diffusion_gemma":
        raise ValueError(f"its model_type is {config['model_type']}")
    shards = [_WHOLE_CHECKPOINT]
    if _INDEX in names:
        shard_of = json.loads((folder / _INDEX).read_bytes())["weight_map"]
        wanted = {shard for tensor, shard in shard_of.items() if tensor.startswith(PREFIXES)}
        shards = sorted(wanted & set(names))
    download(cache, commit, shards, options.progress)
    tensors = chain.from_iterable(read_safetensors(folder / shard, PREFIXES) for shard in shards)
    write_projector(target, config, tensors)


def _listing(repository: str) -> tuple[str, list[str]]:
    listing = hub.HfApi().model_info(repository, timeout=TIMEOUT_SECONDS)
    return listing.sha or "main", [file.rfilename for file in listing.siblings or []]
