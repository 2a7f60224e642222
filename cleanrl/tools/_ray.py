"""Running a sweep's jobs on a Ray cluster."""

import logging
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event

from cleanrl.runtime.errors import require_extra, translate_errors
from cleanrl.tools._jobs import Job

with require_extra("ray"):
    import ray


def run_on_node(job: Job, settings: dict[str, str]) -> str | None:
    if not job.sweep_directory.is_dir():
        return f"{socket.gethostname()} cannot see {job.sweep_directory}: every node needs it on shared storage"
    return job.run(dict(os.environ) | settings, should_stop=lambda: False)  # a cancelled task gets a KeyboardInterrupt


@contextmanager
def connect_to_cluster(
    address: str, cpus: float, gpus: float, environment: dict[str, str], stop: Event
) -> Iterator[Callable[[Job], str | None]]:
    """Yield a function that runs one job there. Ray starts it again if its worker dies, and it then resumes."""
    with translate_errors(f"cannot join a Ray cluster at {address}: check --ray-address and `ray status`", Exception):
        if match := re.fullmatch(r"(?:ray://)?(.+):(\d+)", address):  # Ray itself would keep trying for many minutes
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=3)(run_on_node)
    settings = {name: value for name, value in environment.items() if re.fullmatch("WANDB_(?!API_KEY).*", name)}
    if not gpus:  # Ray restricts the visible GPUs only for a task that reserves some
        settings["CUDA_VISIBLE_DEVICES"] = ""

    def run_job(job: Job) -> str | None:
        result = task.remote(job, settings)
        while not ray.wait([result], timeout=0.2)[0]:
            if stop.is_set():
                ray.cancel(result)
                break
        try:
            return ray.get(result)
        except ray.exceptions.RayError as error:
            return str(error).strip().splitlines()[-1]

    try:
        yield run_job
    finally:
        ray.shutdown()
