"""`cleanrl benchmark`: run one command over envs and seeds."""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Event

from tqdm import tqdm

from cleanrl.runtime.errors import require, translate_errors
from cleanrl.tools import _machine
from cleanrl.tools._jobs import Job


def get_git_commit() -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        return subprocess.check_output(describe, text=True, stderr=subprocess.DEVNULL).strip()
    return None


def plan_jobs(command: str, env_ids: list[str], seeds: range) -> list[Job]:
    """Every env of the first seed, then of the next. The same command always gets the same directory."""
    with translate_errors("--command has an unclosed quote", ValueError):
        words = shlex.split(command)
    require(words, '--command needs a command, such as "python cleanrl/td3_continuous_action.py"')
    for word in words:
        require(not re.match("--(env[-_]id|seed|resume)(=|$)", word), f"leave {word} out of --command: it is set here")
    parser = argparse.ArgumentParser("--command", add_help=False, allow_abbrev=False)
    parser.add_argument("--runs-dir", "--runs_dir", default="runs")
    known, words = parser.parse_known_args(words)
    script = next((found[1] for word in words if (found := re.search(r"(?:^cleanrl\.|\b(?=\w+\.py$))(\w+)", word))), "")
    sweep = Path(known.runs_dir, f"{script or 'sweep'}-{zlib.crc32(shlex.join(words).encode()):08x}")
    shared = sweep.expanduser().absolute(), Path.cwd(), get_git_commit()
    return [Job(tuple(words), env_id, seed, *shared) for seed in seeds for env_id in dict.fromkeys(env_ids)]


def format_single_line(words: list[str]) -> str:
    """A shell command without line breaks. In a JSON value they are whitespace; elsewhere they are refused."""
    for word in words:
        if "\n" in word:
            with translate_errors(
                "--dry-run prints one line per run: remove the line break from --command", ValueError
            ):
                json.loads(word.partition("=")[2] if word.startswith("--") else word)
    return shlex.join(re.sub(r"\s*\n\s*", " ", word) for word in words)


def make_local_runner(workers: int, environment: dict[str, str], stop: Event) -> Callable[[Job], str | None]:
    """A function that runs one job on a free partition of the cores and GPUs."""
    free_partitions: SimpleQueue[tuple[list[int], list[str]]] = SimpleQueue()
    for partition in zip(
        _machine.partition_evenly(_machine.get_cores(), workers),
        _machine.partition_evenly(_machine.get_visible_gpus(), workers),
        strict=True,
    ):
        free_partitions.put(partition)

    def run(job: Job) -> str | None:
        cores, gpus = partition = free_partitions.get()
        try:
            _machine.set_cpu_affinity(cores)
            limits = {"OMP_NUM_THREADS": str(len(cores))} | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
            return job.run(environment | limits, stop.is_set)
        finally:
            free_partitions.put(partition)

    return run


def supervise_jobs(jobs: list[Job], run: Callable[[Job], str | None], workers: int, stop: Event) -> list[Job]:
    """Run the jobs, showing their progress, and return those that failed."""
    failed, running = list[Job](), set[Job]()

    def run_and_report(job: Job) -> None:
        if stop.is_set():
            return
        running.add(job)
        try:
            error_message = run(job)
        except OSError as error:
            error_message = str(error)
        running.remove(job)
        if not stop.is_set():
            tqdm.write(f"{job} failed: {error_message}\n  See {job.log_path}" if error_message else f"{job} finished")
            failed.extend([job] if error_message else [])

    layout = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"
    with ThreadPoolExecutor(workers) as pool, tqdm(total=len(jobs), bar_format=layout, disable=None) as bar:
        pending = {pool.submit(run_and_report, job) for job in jobs}
        while pending:
            done, pending = wait(pending, timeout=1)
            for future in done:
                future.result()
            if not stop.is_set():
                bar.n = min(len(jobs), len(jobs) - len(pending) + sum(job.get_progress() for job in list(running)))
                bar.refresh()
    return failed


def main(
    command: str,
    env_ids: list[str],
    num_seeds: int = 3,
    start_seed: int = 1,
    workers: int | None = None,
    ray_address: str | None = None,
    ray_cpus: float = 1,
    ray_gpus: float = 0,
    dry_run: bool = False,
) -> None:
    """Run a training command for each env and seed. Started again, it skips finished runs and resumes the others.

    Args:
        command: The script and its flags, in quotes, without --env-id and --seed.
        env_ids: The envs.
        num_seeds: Seeds per env.
        start_seed: The first seed; the others count up.
        workers: Runs at a time: by default 1, or on Ray as many as fit.
        ray_address: Run on this Ray cluster: HOST:PORT, or auto.
        ray_cpus: Cores that each run reserves on Ray.
        ray_gpus: GPUs that each run reserves on Ray; 0.25 puts four on a card.
        dry_run: Print the commands that are left to run, one a line.
    """
    require(env_ids, "--env-ids needs one or more ids")
    require(1 <= num_seeds * len(env_ids) <= 10_000, "--num-seeds must be 1 or more, and a sweep at most 10000 runs")
    require(start_seed >= 0, "--start-seed must be 0 or more")
    require(workers is None or workers >= 1, "--workers must be 1 or more; --dry-run only prints the commands")
    require(ray_cpus > 0 and ray_gpus >= 0, "--ray-cpus must be above 0, and --ray-gpus 0 or more")
    require(ray_address or (ray_cpus, ray_gpus) == (1, 0), "--ray-cpus and --ray-gpus need --ray-address")
    all_jobs = plan_jobs(command, env_ids, range(start_seed, start_seed + num_seeds))
    jobs, first = [job for job in all_jobs if not job.is_finished()], all_jobs[0]
    if dry_run:
        return print("".join(format_single_line(job.get_command()) + "\n" for job in jobs), end="")
    require(ray_address or shutil.which(first.words[0]), f"--command starts with {first.words[0]}, which is no program")
    tags = ",".join(filter(None, [os.environ.get("WANDB_TAGS"), first.commit]))
    environment, stop = dict(os.environ) | ({"WANDB_TAGS": tags} if tags else {}), Event()
    workers = max(1, min(len(jobs), workers or (1000 if ray_address else 1)))
    with ExitStack() as cleanup:
        if ray_address:
            from cleanrl.tools._ray import connect_to_cluster

            run = cleanup.enter_context(connect_to_cluster(ray_address, ray_cpus, ray_gpus, environment, stop))
        else:
            run = make_local_runner(workers, environment, stop)
        with translate_errors(f"cannot write to {first.sweep_directory}: check --runs-dir", OSError):
            first.sweep_directory.mkdir(parents=True, exist_ok=True)
        for number in signal.SIGINT, signal.SIGTERM:
            cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        print(f"{len(jobs)} of {len(all_jobs)} runs to do, in {first.sweep_directory}", flush=True)
        failed = supervise_jobs(jobs, run, workers, stop)
    if stop.is_set():
        print("Stopped. The same command continues from here.")
        raise KeyboardInterrupt
    require(not failed, f"{len(failed)} of {len(all_jobs)} runs failed: {', '.join(map(str, failed))}")
    print("All finished. See them with: cleanrl report", shlex.quote(str(first.sweep_directory)))
