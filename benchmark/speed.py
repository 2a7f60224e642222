"""Time each script beside its peer on the same work: `python benchmark/speed.py`. Linux only.

Results go to benchmark/results/speed.json, with the table and the chart that the docs show beside it.
"""

import os
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import tyro
from record import RESULTS, save_results
from speed_report import compute_ratios, write_report
from turns import BenchmarkWorker

ALGORITHMS = ("ddpg", "td3", "sac", "ppo")
PEERS = {"torch": "sb3", "jax": "sbx"}


@dataclass
class Scenario:
    algorithms: tuple[str, ...]
    flags: dict[str, Any] = field(default_factory=dict)
    one_core: bool = False
    full: bool = False  # start with a million transitions in the replay buffer
    copies: int = 1  # runs side by side
    min_seconds: float = 0  # of a turn


SCENARIOS = {
    "defaults": Scenario(ALGORITHMS),
    "pendulum": Scenario(("td3", "ppo"), {"env_id": "Pendulum-v1"}),
    "humanoid": Scenario(("sac", "ppo"), {"env_id": "Humanoid-v5"}),
    "16-envs": Scenario(("td3", "ppo"), {"num_envs": 16}),
    "16-async-envs": Scenario(("td3", "ppo"), {"num_envs": 16, "async_envs": True}),
    "one-core": Scenario(("td3", "ppo"), one_core=True),
    "two-runs": Scenario(("td3", "ppo"), copies=2, min_seconds=3),  # a run takes a moment to notice the other
    "normalized": Scenario(("td3",), {"normalize_obs": True, "normalize_reward": True}),
    "5-step": Scenario(("td3",), {"n_step": 5}),
    "ou-noise": Scenario(("ddpg",), {"exploration": "ou"}),
    "parameter-noise": Scenario(("ddpg",), {"exploration": "parameter"}),
    "batch-1024": Scenario(("sac",), {"batch_size": 1024}),
    "full-buffer": Scenario(("td3",), full=True),
}


def count_flops_per_step(algorithm: str, flags: dict[str, Any]) -> float:
    """Arithmetic in the matrix products that the update cannot do without."""
    env: Any = gym.make(flags["env_id"])
    [obs] = env.observation_space.shape
    [action] = env.action_space.shape
    width = 64 if algorithm == "ppo" else 256

    def count_pass_flops(inputs: int, outputs: int) -> tuple[int, int]:
        """A forward pass, and one with a training step's backward pass."""
        forward = 2 * width * (inputs + width + outputs)
        return forward, 3 * forward - 2 * width * inputs

    if algorithm == "ppo":
        return 10 * (count_pass_flops(obs, action)[1] + count_pass_flops(obs, 1)[1])
    actor, train_actor = count_pass_flops(obs, action * (1 + (algorithm == "sac")))
    critic, train_critic = count_pass_flops(obs + action, 1)
    critic_step = actor + (1 if algorithm == "ddpg" else 2) * (critic + train_critic)
    actor_step = train_actor + 4 * critic if algorithm == "sac" else (train_actor + 2 * critic) / 2
    return flags.get("batch_size", 256) * (critic_step + actor_step)


def measure_ceiling() -> float:
    """The best float32 rate of a 256 x 256 x 256 product on this processor, from MKL or oneDNN, in FLOP/s."""
    import torch

    x = torch.randn(256, 256)
    best = 0.0
    for product in [lambda: x @ x, lambda: torch.ops.mkldnn._linear_pointwise(x, x.T, None, "none", [], "")] * 20:
        start = time.perf_counter()
        for _ in range(200):
            product()
        best = max(best, 200 * 2 * 256**3 / (time.perf_counter() - start))
    return best


def measure_speed(algorithm: str, scenario: Scenario, turns: int, seconds: float) -> list[dict[str, Any]]:
    flags = {"env_id": "HalfCheetah-v4", "num_envs": 1} | scenario.flags
    cores = 1 if scenario.one_core else len(os.sched_getaffinity(0))
    seconds = max(seconds, scenario.min_seconds)
    with ExitStack() as stack:

        def start(library: str, one_core: bool = scenario.one_core) -> BenchmarkWorker:
            job: dict[str, Any] = dict(library=library, algorithm=algorithm, flags=flags, full=scenario.full)
            worker = BenchmarkWorker(stack, scenario.copies, one_core=one_core, **job)
            worker.wait_until_ready()  # before the next starts, since start-up is timed
            return worker

        # Each peer is credited with its best setting: torch's thread count, or for JAX the cores that it may use.
        sb3 = start("sb3")
        entries = [("torch", start("torch"), 0), *(("sb3", sb3, n) for n in {1, cores})]
        entries += [("jax", start("jax"), 0), ("sbx", start("sbx"), 0)]
        if scenario is SCENARIOS["defaults"]:
            entries.append(("sbx", start("sbx", one_core=True), 0))
            turns *= 3
        rates = [[worker.run_turn(seconds, threads) for _, worker, threads in entries] for _ in range(turns)]
    best: dict[str, Any] = {}
    for (library, worker, _), series in sorted(
        zip(entries, zip(*rates, strict=True), strict=True), key=lambda x: median(x[1])
    ):
        best[library] = dict(rate=round(median(series)), first_update=round(worker.first_update, 1))
        best[library] |= dict(peak_mb=round(worker.peak / 1e6), turns=[round(rate) for rate in series])
    shared = dict(algorithm=algorithm, flops=count_flops_per_step(algorithm, flags))
    return [shared | dict(framework=ours, ours=best[ours], peer=best[peer]) for ours, peer in PEERS.items()]


def main(
    scenarios: tuple[str, ...] = tuple(SCENARIOS),
    turns: int = 3,
    seconds: float = 1.0,
    output: Path = RESULTS / "speed.json",
) -> None:
    """Time each script beside its peer. A GPU is used if there is one.

    Args:
        scenarios: Which to run. The file keeps the others, if they were measured on the same hardware.
        turns: Timed turns per trainer, and three times as many for the defaults; the median counts.
        seconds: The shortest length of a turn.
        output: The results file.
    """
    if unknown := set(scenarios) - set(SCENARIOS):
        sys.exit(f"error: no scenario {', '.join(unknown)}: choose from {', '.join(SCENARIOS)}")
    save_results(output, "ceiling", round(measure_ceiling()))
    for name in scenarios:
        rows = []
        for algorithm in SCENARIOS[name].algorithms:
            for row in measure_speed(algorithm, SCENARIOS[name], turns, seconds):
                ours, peer = row["ours"]["rate"], row["peer"]["rate"]
                label = f"{name:16}{algorithm:5}{row['framework']:6}"
                print(f"{label}{ours:7} steps/s, peer {peer:6}: {median(compute_ratios(row)):.2f}x", flush=True)
                rows.append(row)
        save_results(output, name, rows)
        write_report(output)


if __name__ == "__main__":
    tyro.cli(main)
