"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that it may run on, or its container's CPU quota if that is less.

    Threads beyond the quota would spend it on polling, and then all be throttled.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The limit, in cores, of each control group that holds the process."""
    mounts = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        # A parent's limit binds too, and a container may see its own group as the root.
        for each in (group, *group.parents):
            folder = mounts / controllers / each
            if controllers:  # Version 1, in which no limit is -1.
                fields = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
            else:  # Version 2, in which no limit is "max".
                fields = _read(folder / "cpu.max").split()
            if len(fields) == 2 and all(map(str.isdecimal, fields)):
                yield int(fields[0]) / int(fields[1])


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:  # It is not Linux, or the group has no such controller.
        return ""
