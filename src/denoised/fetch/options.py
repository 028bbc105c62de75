"""What a command wants of a model that may have to be downloaded."""

from dataclasses import dataclass, field
from pathlib import Path

from denoised.fetch.progress import Progress


@dataclass(frozen=True, kw_only=True)
class FetchOptions:
    headers_into: Path | None = None  # download only the files' headers, to this folder
    update: bool = False  # take the hub's newest revision, and not the one that was served before
    progress: Progress = field(default_factory=Progress)
