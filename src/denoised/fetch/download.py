"""Downloads files into the hub's cache, so that a stopped download goes on where it was.

The hub's library starts each attempt anew and checks only its size. So we fetch a file's blob
ourselves, and the library, which finds the blob there, links it into the snapshot.
"""

import errno
import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
import structlog
from filelock import Timeout
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from denoised.errors import StartupError
from denoised.fetch.hub_cache import HubCache
from denoised.fetch.progress import Progress, in_words
from denoised.host import system

log = structlog.get_logger()

TIMEOUT_SECONDS = 15
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the ETag of a large file
_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR}


@dataclass(frozen=True, kw_only=True)
class _File:
    name: str
    url: str
    etag: str
    size: int
    blob: Path
    link: Path  # in the snapshot

    @property
    def suffix(self) -> str:
        """The suffix of this name's unfinished downloads, of whichever revision."""
        return f".{hashlib.sha256(self.name.encode()).hexdigest()[:8]}.incomplete"

    @property
    def unfinished(self) -> Path:
        return self.blob.with_name(self.etag + self.suffix)

    def is_finished(self) -> bool:
        return self.blob.exists() or self.link.exists()

    def missing_bytes(self) -> int:
        with suppress(FileNotFoundError):
            return max(self.size - self.unfinished.stat().st_size, 0)
        return 0 if self.is_finished() else self.size


def download(cache: HubCache, commit: str, names: list[str], progress: Progress) -> Path:
    """Fetches those files of a revision that the cache lacks, and returns the snapshot's folder."""
    snapshot = cache.snapshot(commit)
    absent = [name for name in names if not (snapshot / name).is_file()]
    if not absent:
        return snapshot
    try:
        files = [_ask_about(cache, commit, name) for name in absent]
        cache.blobs.mkdir(parents=True, exist_ok=True)
        for file in files:
            _remove_leftovers(cache, file)
        _download_all(cache, commit, files, progress)
    except StartupError:
        raise
    except Exception as error:  # the client's own errors, and those of whichever HTTP library
        raise failure(cache, error) from None
    return snapshot


def request_headers() -> dict[str, str]:
    return build_hf_headers() | {"Accept-Encoding": "identity"}


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def failure(cache: HubCache, error: Exception) -> StartupError:
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return StartupError(
            f"Hugging Face has no repository {cache.repository} that you may read; "
            "check the name, or set HF_TOKEN if it is private or gated"
        )
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return StartupError(
            f"cannot write {cache.repository} to {cache.root}: {system.reason(error)}; mend that "
            "and run this again to go on, or set HF_HOME to another folder"
        )
    return StartupError(
        f"cannot download {cache.repository} ({reason(error)}); "
        "check the network and run this again to go on, or give a local file with -m"
    )


def reason(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def _ask_about(cache: HubCache, commit: str, name: str) -> _File:
    url = hub.hf_hub_url(cache.repository, name, revision=commit)
    metadata = hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
    # The ETag becomes a file's name.
    if metadata.size is None or not metadata.etag or not re.fullmatch(r"[\w-]+", metadata.etag):
        raise ValueError(f"the hub gives no usable size or ETag for {name}")
    return _File(
        name=name,
        url=url,
        etag=metadata.etag,
        size=metadata.size,
        blob=cache.blobs / metadata.etag,
        link=cache.snapshot(commit) / name,
    )


def _remove_leftovers(cache: HubCache, file: _File) -> None:
    """Removes what cannot be resumed: the library's attempts, and ours at another revision."""
    for path in cache.blobs.glob("*.incomplete"):
        etag = path.name.partition(".")[0]
        is_of_file = etag == file.etag or path.name.endswith(file.suffix)
        if is_of_file and (path != file.unfinished or file.is_finished()):
            with suppress(Timeout), cache.lock(etag, blocking=False):
                path.unlink(missing_ok=True)


def _download_all(cache: HubCache, commit: str, files: list[_File], progress: Progress) -> None:
    def missing_bytes() -> int:
        return sum(file.missing_bytes() for file in files)

    _require_room(cache, missing_bytes())
    with progress.following(sum(file.size for file in files), missing_bytes):
        log.info(f"downloading {cache.repository} to {cache.root}; it has {progress.summary}")
        for file in files:
            # The hub sends a larger file only through Xet, which the library cannot resume.
            if file.size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                with cache.lock(file.etag):
                    _fetch_blob(file)
            hub.hf_hub_download(cache.repository, file.name, revision=commit)
            if not file.link.is_symlink():  # on Windows, the snapshot may have been given a copy
                file.blob.unlink(missing_ok=True)
    log.info(f"downloaded {cache.repository} at revision {commit[:12]}")


def _require_room(cache: HubCache, needed: int) -> None:
    free = shutil.disk_usage(cache.blobs).free
    if needed > free:
        raise StartupError(
            f"{cache.repository} needs {in_words(needed)} more in {cache.root}, and that disk has "
            f"{in_words(free)} free; make room, or set HF_HOME to a folder on another disk"
        )


def _fetch_blob(file: _File) -> None:
    if file.is_finished():
        return
    is_resumed = file.unfinished.exists()
    with file.unfinished.open("ab") as output:
        if output.tell() < file.size:
            http_get(
                file.url,
                output,
                resume_size=output.tell(),
                headers=request_headers(),
                expected_size=file.size,
                displayed_filename=file.name,
            )
        output.flush()
        os.fsync(output.fileno())  # or a power cut could leave a damaged blob under its full name
    if _is_intact(file):
        file.unfinished.replace(file.blob)
        return
    file.unfinished.unlink()
    if not is_resumed:
        raise StartupError(
            f"{file.name} arrived damaged: its SHA-256 is not the one that the hub names; "
            "run this again, and check any proxy or mirror if it happens again"
        )
    log.warning(f"the unfinished copy of {file.name} was damaged, so it is downloaded again")
    _fetch_blob(file)


def _is_intact(file: _File) -> bool:
    if file.unfinished.stat().st_size != file.size:
        return False
    return not _SHA256.fullmatch(file.etag) or sha256_of(file.unfinished) == file.etag
