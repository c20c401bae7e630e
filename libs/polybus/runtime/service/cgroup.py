"""The limits that a control group puts on this process."""

import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_UNLIMITED_BYTES = 2**60


def _read(*paths: Path) -> list[str]:
    try:
        return [word for path in paths for word in path.read_text().split()]
    except OSError:
        return []


def cpu_limit(root: Path = CGROUP) -> float | None:
    """In cores; None without a limit."""
    words = _read(root / "cpu.max") or _read(root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us")
    return int(words[0]) / int(words[1]) if words and words[0].isdigit() else None


def usable_cores() -> float:
    return cpu_limit() or os.cpu_count() or 1


def memory_limit(root: Path = CGROUP) -> int | None:
    """In bytes; None without a limit."""
    words = _read(root / "memory.max") or _read(root / "memory/memory.limit_in_bytes")
    return int(words[0]) if words and words[0].isdigit() and int(words[0]) < _UNLIMITED_BYTES else None
