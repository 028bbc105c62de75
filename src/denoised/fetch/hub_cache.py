"""One repository in the hub library's cache, whose layout other tools share."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import BaseFileLock, FileLock
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from denoised.fetch import quants

_PROJECTOR_PIN = "denoised-projector"  # not among the refs, where the library expects only commits
_NO_PROJECTOR = "none"


class HubCache:
    def __init__(self, repository: str) -> None:
        self.repository = repository
        self.root = Path(constants.HF_HUB_CACHE)
        self._folder = self.root / repo_folder_name(repo_id=repository, repo_type="model")
        self.blobs = self._folder / "blobs"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def lock(self, etag: str, *, blocking: bool = True) -> BaseFileLock:
        """Returns the lock that the hub's library also holds while it downloads a blob."""
        return FileLock(
            self.root / ".locks" / self._folder.name / f"{etag}.lock", blocking=blocking
        )

    def pinned_model(self, quant: str | None) -> Path | None:
        """Returns the copy that was served before, if it is still whole."""
        commit = self._read_ref(_pin_name(quant))
        return self._model(commit, quant) if commit else None

    def any_model(self, quant: str | None) -> Path | None:
        models = (self._model(commit, quant) for commit in self._commits())
        return next(filter(None, models), None)

    def commit_with(self, names: list[str]) -> str | None:
        """Returns a cached revision that has all these files."""
        for commit in self._commits():
            if all((self.snapshot(commit) / name).is_file() for name in names):
                return commit
        return None

    def pin(self, quant: str | None, commit: str) -> None:
        """Remembers a revision in a ref of our own, as any tool may move `main`."""
        self.write_ref(_pin_name(quant), commit)

    def pinned_projector(self) -> tuple[bool, Path | None]:
        """Returns whether it is known if the repository has a projector, and then its file."""
        try:
            pinned = (self._folder / _PROJECTOR_PIN).read_text()
        except OSError:
            return False, None
        if pinned == _NO_PROJECTOR:
            return True, None
        if pinned and (path := self._folder / "snapshots" / pinned).is_file():
            return True, path
        return False, None

    def pin_projector(self, path: Path | None) -> None:
        pinned = path.relative_to(self._folder / "snapshots").as_posix() if path else _NO_PROJECTOR
        with suppress(OSError):  # a cache may be mounted read-only
            (self._folder / _PROJECTOR_PIN).write_text(pinned)

    def write_ref(self, name: str, commit: str) -> None:
        path = self._folder / "refs" / name
        with suppress(OSError):  # a cache may be mounted read-only
            path.parent.mkdir(exist_ok=True)
            path.write_text(commit)

    def _read_ref(self, name: str) -> str | None:
        with suppress(OSError):
            return (self._folder / "refs" / name).read_text().strip()
        return None

    def _commits(self) -> list[str]:
        """Returns the cached revisions: that of `main`, and then the others, the newest first."""
        main = self._read_ref("main")
        snapshots = sorted(
            self._folder.glob("snapshots/*"),
            key=lambda snapshot: (snapshot.name == main, snapshot.stat().st_mtime),
            reverse=True,
        )
        return [snapshot.name for snapshot in snapshots]

    def _model(self, commit: str, quant: str | None) -> Path | None:
        snapshot = self.snapshot(commit)
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        parts = quants.choose(names, quant)
        if quants.is_whole(parts) and all((snapshot / part).is_file() for part in parts):
            return snapshot / parts[0]
        return None


def _pin_name(quant: str | None) -> str:
    return f"denoised-{quote((quant or 'default').lower(), safe='')}"
