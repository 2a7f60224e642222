"""Run the GPU tests, and time the scripts on the GPU beside their peers and --no-cuda: `python benchmark/gpu.py`."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

import tyro
from record import RESULTS, save_results
from turns import compute_median_ratio, measure_jobs

from cleanrl.tools._machine import get_gpu_names

PEERS = {"torch": "sb3", "jax": "sbx"}
FRAMEWORKS = {"ddpg": PEERS, "td3": PEERS, "sac": PEERS, "ppo": PEERS, "td7": PEERS, "d4pg": ["jax"]}


def list_variants(algorithm: str, framework: str) -> dict[str, dict[str, Any]]:
    variants: dict[str, dict[str, Any]] = {"--no-cuda": {"cuda": False}, "defaults": {}}
    graph_flags = {"cudagraphs": True} if framework == "torch" else {}
    if graph_flags:
        variants["--cudagraphs"] = graph_flags
    if algorithm != "ppo":
        variants["--cudagraphs --overlap" if graph_flags else "--overlap"] = graph_flags | {"overlap": True}
    return variants


def measure_algorithm(algorithm: str, turns: int, seconds: float) -> list[dict[str, Any]]:
    common_flags = {"env_id": "HalfCheetah-v4", "num_envs": 1, "async_envs": False}
    if algorithm == "td7":
        common_flags["policy_checkpoints"] = False  # so that each turn has as many updates as steps
    jobs = {}
    for framework in FRAMEWORKS[algorithm]:
        if algorithm not in ("td7", "d4pg"):  # the peers have neither
            jobs[framework, PEERS[framework]] = dict(library=PEERS[framework], algorithm=algorithm, flags=common_flags)
        for name, flags in list_variants(algorithm, framework).items():
            jobs[framework, name] = dict(library=framework, algorithm=algorithm, flags=common_flags | flags)
    rates = dict(zip(jobs, measure_jobs(list(jobs.values()), turns, seconds), strict=True))
    rows = []
    for (framework, name), series in rates.items():
        row = {"Script": f"{algorithm} {framework}", "Variant": name, "Steps/s": round(median(series))}
        for title, baseline in ("Over the peer", PEERS[framework]), ("Over --no-cuda", "--no-cuda"):
            baseline_series = rates.get((framework, baseline))
            row[title] = f"{compute_median_ratio(series, baseline_series):.2f}" if baseline_series else ""
        rows.append(row)
        print(row, flush=True)
    return rows


def main(turns: int = 7, seconds: float = 0.3, output: Path = RESULTS / "gpu.json") -> None:
    """The exit status is that of the tests.

    Args:
        turns: Timed turns per trainer; the median counts.
        seconds: The shortest length of a turn.
        output: The results file.
    """
    if not get_gpu_names():
        sys.exit("error: nvidia-smi lists no GPU: use benchmark/speed.py on a CPU")
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}  # for SBX
    tests = Path(__file__).parent.parent / "tests/test_gpu.py"
    options = ["-q", "--tb=short", "-m", "slow or not slow", "-n", "auto", "--maxprocesses=12"]
    status = subprocess.call([sys.executable, "-m", "pytest", *options, tests])
    rows = []
    for algorithm in FRAMEWORKS:
        rows += measure_algorithm(algorithm, turns, seconds)
        save_results(output, "gpu", rows)
    sys.exit(status)


if __name__ == "__main__":
    tyro.cli(main)
