"""Builds a file in the user's cache, where it appears only once it is complete."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from denoised.errors import StartupError
from denoised.host import system


def built_once(
    path: Path, write: Callable[[Path], None], *, what: str, size: str, again: bool = False
) -> Path:
    """`what` and `size` describe the file in an error."""
    if path.exists() and not again:
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("build.lock")):
            if again or not path.exists():
                _build(path, write)
    except OSError as error:
        raise StartupError(
            f"cannot build {what} in {path.parent}: {system.reason(error)}; "
            f"set XDG_CACHE_HOME to a folder with {size} free"
        ) from None
    return path


def _build(path: Path, write: Callable[[Path], None]) -> None:
    unfinished = path.with_name("build.partial")  # the next build overwrites one left behind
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
