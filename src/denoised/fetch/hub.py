"""Finds a model of the Hugging Face hub: the copy that was served before, or else a download."""

from pathlib import Path
from typing import Any

import huggingface_hub as hub
import structlog
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from denoised.fetch import quants
from denoised.fetch.download import TIMEOUT_SECONDS, download, failure, reason, request_headers
from denoised.fetch.hub_cache import HubCache
from denoised.fetch.options import FetchOptions

log = structlog.get_logger()

_HEADER_BYTES = 32 << 20  # twice the header of a model with a vocabulary of 262,144


def download_gguf(repository: str, quant: str | None, options: FetchOptions) -> Path:
    """Fetches every part of one quantisation or named file, and returns the first."""
    cache = HubCache(repository)
    if not options.update and (pinned := cache.pinned_model(quant)):
        return pinned
    try:
        # Not list_repo_files, which retries for half a minute when the machine is offline.
        listing = hub.HfApi().model_info(repository, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # the client's own errors, and those of whichever HTTP library
        if not options.update and (cached := cache.any_model(quant)):
            log.info(f"using the cached copy of {repository}: {reason(error)}")
            return cached
        raise failure(cache, error) from None
    names = [file.rfilename for file in listing.siblings or []]
    parts = quants.choose(names, quant)
    if not parts or not listing.sha:
        raise quants.no_such_file(repository, quant, names)
    commit = None if options.update else cache.commit_with(parts)
    if not commit:
        if options.headers_into:
            return min(download_header(cache, part, options.headers_into) for part in parts)
        commit = listing.sha
        download(cache, commit, parts, options.progress)
        cache.write_ref("main", commit)
    cache.pin(quant, commit)
    return cache.snapshot(commit) / parts[0]


def download_header(cache: HubCache, name: str, folder: Path) -> Path:
    """Downloads only a GGUF's header, into a sparse file of the full size."""
    path = folder / Path(name).name
    url = hub.hf_hub_url(cache.repository, name)
    options: dict[str, Any] = {
        "headers": request_headers(),
        "follow_redirects": True,
        "timeout": TIMEOUT_SECONDS,
    }
    try:
        with hub.get_session().stream("GET", url, **options) as reply, path.open("wb") as file:
            hf_raise_for_status(reply)
            for chunk in reply.iter_bytes():
                file.write(chunk)
                if file.tell() >= _HEADER_BYTES:
                    file.truncate(int(reply.headers["content-length"]))
                    break
    except Exception as error:
        raise failure(cache, error) from None
    return path
