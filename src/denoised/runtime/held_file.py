"""Holds a file open, so that renaming or replacing it does not change what we read."""

import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from denoised.errors import FileOverwritten, StartupError


class HeldFile:
    """An open file. A pickled copy in another process can read it while the original lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._link = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")  # only Linux has it
        self.opened = os.fstat(self._descriptor)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        """Gives a name for this very file, as llama.cpp opens files by name."""
        name = self._link if self._is_at(self._link) else self.path
        self._require_at(name)
        try:
            yield name
        except StartupError as error:
            link = rf"{re.escape(str(self._link))}\b"  # llama.cpp's reasons quote it
            error.args = (re.sub(link, lambda _: str(self.path), str(error)),)
            raise
        self._require_at(name)

    def require_unchanged(self) -> None:
        """Raises if the file was overwritten. Only the process that opened it may call this."""
        with suppress(OSError):  # a network disk that fails to answer has not changed the file
            now = os.fstat(self._descriptor)
            if (now.st_size, now.st_mtime_ns) != (self.opened.st_size, self.opened.st_mtime_ns):
                raise FileOverwritten(
                    f"{self.path} was overwritten while in use (its size or time has changed); "
                    "start the server again, and next time rename a new file over it"
                )

    def _is_at(self, name: Path) -> bool:
        try:
            return os.path.samestat(name.stat(), self.opened)
        except OSError:
            return False

    def _require_at(self, name: Path) -> None:
        if not self._is_at(name):
            raise StartupError(
                f"{self.path} is no longer the file that was opened; start the server again"
            )
