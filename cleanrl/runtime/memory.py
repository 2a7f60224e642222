"""Refusing storage that does not fit in memory, before training starts."""

from contextlib import suppress
from pathlib import Path

import psutil

from cleanrl.runtime.errors import require

CGROUP_LIST = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_available_memory() -> int:
    """Bytes that this process can allocate on the host, within the cgroup limits of a container or a Slurm job."""
    available = psutil.virtual_memory().available
    for line in CGROUP_LIST.read_text().splitlines() if CGROUP_LIST.exists() else []:
        _, controllers, cgroup = line.split(":", 2)
        if not controllers:  # version 2
            root, limit_file, usage_field = CGROUP_ROOT, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, usage_field = CGROUP_ROOT / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        relative_path = Path(cgroup.lstrip("/"))
        for directory in relative_path, *relative_path.parents:
            with suppress(OSError, ValueError, KeyError):  # no limit at this level
                limit = int((root / directory / limit_file).read_text())
                statistics = dict(map(str.split, (root / directory / "memory.stat").read_text().splitlines()))
                available = min(available, limit - int(statistics[usage_field]))
    return available


def require_memory(required_bytes: int, available_bytes: int, flag: str) -> None:
    sizes = f"{required_bytes / 1e9:,.1f} GB but {available_bytes / 1e9:,.1f} GB is available"
    require(required_bytes <= available_bytes, f"storage needs {sizes}: lower {flag}")
