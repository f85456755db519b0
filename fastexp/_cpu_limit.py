"""The number of CPUs available to this process."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath

from ._native import lib


def count_usable_cpus(root: str = "/") -> int:
    """The minimum of the affinity mask, or Python's `cpu_count` option, and every cgroup quota."""
    affinity_count = max(os.process_cpu_count() or 1, int(lib.fx_count_openmp_cpus()))
    # PYTHON_CPU_COUNT and -X cpu_count override both of Python's counts.
    cpu_count = min(affinity_count, os.cpu_count() or affinity_count)
    return min([cpu_count, *_read_quotas(root)]) if sys.platform == "linux" else cpu_count


def _read_quotas(root: str) -> Iterator[int]:
    for line in _read_text(root, "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for directory in _list_group_directories(root, controllers, PurePosixPath(path)):
            fields = " ".join(
                _read_text(root, directory.lstrip("/"), name) for name in files
            ).split()
            if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
                yield max(1, int(fields[0]) // int(fields[1]))


def _list_group_directories(root: str, controllers: str, group: PurePosixPath) -> Iterator[str]:
    """The directories of `group` and of its visible ancestors."""
    ancestors = [group, *group.parents]
    mounts = [mount for mount in _list_mounts(root, bool(controllers)) if mount[0] in ancestors]
    if not mounts:  # assume the conventional mount points, with any ancestor as their root
        names = {"cpu", controllers} if controllers else {""}
        mounts = [(ancestor, f"/sys/fs/cgroup/{name}") for name in names for ancestor in ancestors]
    for mount_root, mount_point in mounts:
        for ancestor in ancestors[: ancestors.index(mount_root) + 1]:
            yield os.path.join(mount_point, ancestor.relative_to(mount_root))


def _list_mounts(root: str, is_v1: bool) -> Iterator[tuple[PurePosixPath, str]]:
    """The root group and mount point of each CPU hierarchy. A container mounts only a subtree."""
    for line in _read_text(root, "proc/self/mountinfo").splitlines():
        match line.split(" "):
            case [_, _, _, mount_root, mount_point, *_, "-", filesystem, _, options]:
                is_cpu_v1 = filesystem == "cgroup" and "cpu" in options.split(",")
                if is_cpu_v1 if is_v1 else filesystem == "cgroup2":
                    yield PurePosixPath(_unescape_path(mount_root)), _unescape_path(mount_point)


def _unescape_path(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _read_text(*path: str) -> str:
    try:
        with open(os.path.join(*path), errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
