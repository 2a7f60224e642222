"""Trainers that stay alive and train in turn, so that a slow period of the machine affects all equally."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any


class BenchmarkWorker:
    """One or more processes of `program`, which take their turns together."""

    def __init__(self, stack: ExitStack, copies: int = 1, program: str = "worker.py", **job: Any) -> None:
        directory = stack.enter_context(TemporaryDirectory())
        self.log = stack.enter_context(Path(directory, "log").open("w+"))  # noqa: SIM115
        command = [sys.executable, str(Path(__file__).resolve().with_name(program)), json.dumps(job)]
        pipes: Any = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True, bufsize=1)
        self.start_time = time.perf_counter()
        self.processes: Any = [
            stack.enter_context(subprocess.Popen(command, cwd=directory, **pipes)) for _ in range(copies)
        ]

    def wait_until_ready(self) -> None:
        self.read_rate()
        self.first_update = time.perf_counter() - self.start_time
        self.run_turn(0.3)  # finishes compiling

    def read_rate(self) -> float:
        lines = [process.stdout.readline() for process in self.processes]
        if not all(lines):
            sys.exit(Path(self.log.name).read_text())
        self.answers = [json.loads(line) for line in lines]
        self.peak = max(answer["peak"] for answer in self.answers)
        return sum(answer["rate"] for answer in self.answers) / len(self.answers)

    def run_turn(self, seconds: float, threads: int = 0) -> float:
        for process in self.processes:
            print(seconds, threads, file=process.stdin)
        return self.read_rate()

    def end_turns(self) -> None:
        for process in self.processes:
            process.stdin.close()


def measure_jobs(jobs: list[dict[str, Any]], turns: int, seconds: float) -> list[tuple[float, ...]]:
    """Start the jobs in parallel, and return each one's steps per second in each turn."""
    with ExitStack() as stack:
        workers = [BenchmarkWorker(stack, **job) for job in jobs]
        for worker in workers:
            worker.wait_until_ready()
        return list(zip(*[[worker.run_turn(seconds) for worker in workers] for _ in range(turns)], strict=True))


def compute_median_ratio(rates: tuple[float, ...], baseline_rates: tuple[float, ...]) -> float:
    return median(rate / baseline for rate, baseline in zip(rates, baseline_rates, strict=True))
