"""Reads the limits of our cgroup and its ancestors, v1 and v2, which psutil does not see."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

ROOT = Path("/")

_PAGE_CACHE = ("active_file", "inactive_file")
_NO_LIMIT = 1 << 62  # v1 writes a huge number where v2 writes "max"


@dataclass(frozen=True, kw_only=True)
class _MemoryFiles:
    limit: str
    usage: str
    prefix: str  # of the statistics that include descendants


_MEMORY_FILES = (
    _MemoryFiles(limit="memory.max", usage="memory.current", prefix=""),
    # Above this, the kernel drops the mapped weights and throttles us.
    _MemoryFiles(limit="memory.high", usage="memory.current", prefix=""),
    _MemoryFiles(limit="memory.limit_in_bytes", usage="memory.usage_in_bytes", prefix="total_"),
)
# Both hold a quota and then a period: v2 in one file, and v1 in two.
_CPU_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])


@dataclass(frozen=True)
class MemoryLimit:
    limit: int
    used: int  # without the page cache, which the kernel drops before an OOM kill


def memory_limits(root: Path = ROOT) -> Iterator[MemoryLimit]:
    for folder in _folders(root, "memory"):
        for files in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # absent, or "max"
                limit = int((folder / files.limit).read_text())
                if limit < _NO_LIMIT:
                    yield MemoryLimit(limit=limit, used=_used_memory(folder, files))


def cpu_quotas(root: Path = ROOT) -> Iterator[int]:
    """Yields each CPU quota, in whole cores."""
    for folder in _folders(root, "cpu"):
        for names in _CPU_FILES:
            with suppress(OSError, ValueError):  # absent, or "max"
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield max(math.floor(quota / period), 1)


def _used_memory(folder: Path, files: _MemoryFiles) -> int:
    statistics = _statistics(folder)
    page_cache = sum(statistics.get(files.prefix + name, 0) for name in _PAGE_CACHE)
    return int((folder / files.usage).read_text()) - page_cache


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
        if not controllers:  # v2, which a hybrid host mounts at "unified"
            mounts = ["", "unified"]
        elif controller in controllers.split(","):
            mounts = [controller]
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for mount in mounts:
            for group in (own, *own.parents):
                yield root / "sys/fs/cgroup" / mount / group
