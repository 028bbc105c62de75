"""Reads the limits of our cgroup and its ancestors, v1 and v2, which psutil does not see."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

ROOT = Path("/")

# The limit, the usage, and the prefix of the statistics that include descendants.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_PAGE_CACHE = ("active_file", "inactive_file")
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class MemoryLimit:
    limit: int
    used: int  # without the page cache, which the kernel drops before an OOM kill


def memory_limits(root: Path = ROOT) -> Iterator[MemoryLimit]:
    for folder in _folders(root, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # absent, or "max"
                limit = int((folder / limit_file).read_text())
                if limit < _NO_LIMIT:
                    statistics = _statistics(folder)
                    cache = sum(statistics.get(prefix + name, 0) for name in _PAGE_CACHE)
                    yield MemoryLimit(limit, int((folder / usage_file).read_text()) - cache)


def cpu_quotas(root: Path = ROOT) -> Iterator[int]:
    """Yields each CPU quota, in whole cores."""
    for folder in _folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield max(math.floor(quota / period), 1)


def _statistics(folder: Path) -> dict[str, int]:
    with suppress(OSError):
        lines = (folder / "memory.stat").read_text().splitlines()
        return {name: int(value) for name, value in map(str.split, lines)}
    return {}


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of our cgroup and its ancestors.

    Some may not exist: a container sees its own cgroup at the top of the tree.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(path.lstrip("/"))
            for mount in (controller,) if controllers else ("", "unified"):
                yield from (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents))
