"""This machine's cores and GPUs: naming them, and dividing them among runs."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path


def get_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if platform.system() == "Linux" else list(range(os.cpu_count() or 1))


def set_cpu_affinity(cores: list[int]) -> None:
    """Keep this thread, and the processes that it starts, on these cores. Only Linux can."""
    if platform.system() == "Linux":
        os.sched_setaffinity(0, cores)


def get_gpu_names() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return re.findall(r"(?m)^GPU \d+: (.+?) \(UUID", listing)


def get_visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return visible.replace(",", " ").split()
    return [str(i) for i in range(len(get_gpu_names()))]


def partition_evenly[T](items: list[T], partition_count: int) -> list[list[T]]:
    """With fewer items than partitions, several partitions get the same item."""
    count = len(items)
    return [
        items[i * count // partition_count : max((i + 1) * count // partition_count, i * count // partition_count + 1)]
        for i in range(partition_count)
    ]


def describe_hardware() -> str:
    """The processor, how many of its cores this thread may use, and the kinds of GPU."""
    processor, count = platform.processor(), len(get_cores())
    if platform.system() == "Linux":
        cpu = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        processor = f"{cpu['model name']} (family {cpu['cpu family']})" if "cpu family" in cpu else platform.machine()
    return f"{processor}, {count} core{'s' * (count > 1)}, {' and '.join(sorted(set(get_gpu_names()))) or 'no GPU'}"
