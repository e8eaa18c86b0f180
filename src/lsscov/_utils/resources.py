"""The memory and CPUs that this process may use, within the limits of its control groups."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress

_MEMBERSHIP_FILE = "/proc/self/cgroup"
_CGROUP_ROOT = "/sys/fs/cgroup"


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the limit of a control group if that is smaller."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for words in _read_settings("memory", ["memory.max"], ["memory.limit_in_bytes"]):
        limits += [int(word) for word in words if word.isdecimal()]
    return min(limits)


@functools.cache
def get_cpu_limit(cpu_count: int) -> int:
    """Return `cpu_count`, or the CPU quota if that is smaller."""
    settings = _read_settings("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quotas = [int(quota) / int(period) for quota, period in settings if quota.isdecimal()]
    return math.ceil(min([cpu_count, *quotas]))


def _read_settings(
    controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[str]]:
    """Yield the words in the files, for this process's group and for each of its ancestors."""
    with suppress(OSError), open(_MEMBERSHIP_FILE) as membership:
        for line in membership.read().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            parts = group.strip("/").split("/")
            for depth in range(len(parts) + 1):
                directory, words = os.path.join(_CGROUP_ROOT, controllers, *parts[:depth]), []
                with suppress(OSError):
                    for name in v1_files if controllers else v2_files:
                        with open(os.path.join(directory, name)) as file:
                            words += file.read().split()
                    yield words
