"""Measure two simplifications against the exact alternative: `python benchmark/ablations.py`."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from record import RESULTS, save_results

from cleanrl import d4pg_continuous_action_jax as d4pg
from cleanrl import sac_continuous_action_jax as sac
from cleanrl.tools._machine import get_cores, set_cpu_affinity
from cleanrl.tools.report import format_mean_and_std

FLAGS: dict[str, Any] = dict(
    env_id="HalfCheetah-v4",
    total_timesteps=60_000,
    learning_starts=5000,
    num_envs=16,
    async_envs=False,
    hidden_sizes=(64, 64),
    batch_size=128,
    updates_per_step=0.25,
    n_step=3,
    tau=0.02,
    layer_norm=True,
    anneal_lr=True,
    normalize_obs=True,
    eval_episodes=3,
    save_model=False,
)


def make_entropy_hook(args: sac.Args) -> Callable[[Any], None]:
    """A step hook that adds the latest step's entropy bonus to the n-step rewards that span it."""
    rng = np.random.default_rng(args.seed)
    episode_step = np.zeros(args.num_envs, int)

    def add_entropy_bonus(run: Any) -> None:
        agent, normalizer, replay_buffer = (run.components[name] for name in ("agent", "normalizer", "replay_buffer"))
        obs = replay_buffer.get_staged_step(0)[:, : run.envs.obs_size] + replay_buffer.obs_origin
        noise = rng.standard_normal((args.num_envs, run.envs.action_size), np.float32)
        _, log_prob = agent.apply_actor(agent.host_actor_params, normalizer.normalize_obs(obs), noise)
        bonus = -np.asarray(sac.get_alpha(agent.state.temperature.params) * log_prob)
        for age in range(1, args.n_step):
            replay_buffer.get_staged_step(age)[:, -2] += args.gamma**age * bonus * (episode_step >= age)
        replay_buffer.write(*replay_buffer.take_staged()[:2])
        episode_step[:] = run.envs.episode_lengths

    return add_entropy_bonus


def compare_sac(seed: int, runs_dir: str) -> tuple[float, float]:
    args = sac.Args(seed=seed, runs_dir=runs_dir, policy_lr=1e-3, **FLAGS)
    return sac.train(args)["eval_return"], sac.train(args, make_entropy_hook(args))["eval_return"]


def compare_d4pg(seed: int, runs_dir: str) -> tuple[float, float]:
    args = d4pg.Args(seed=seed, runs_dir=runs_dir, learning_rate=1e-3, **FLAGS)
    components: dict[str, Any] = {}
    simplified_return = d4pg.train(args, lambda run: components.update(run.components))["eval_return"]
    support = components["support"]
    return simplified_return, d4pg.train(replace(args, v_min=support.low, v_max=support.high))["eval_return"]


def run_comparison(compare: Callable[[int, str], tuple[float, float]], seed: int) -> tuple[float, float]:
    with TemporaryDirectory() as runs_dir, open(os.devnull, "w") as null_device, redirect_stdout(null_device):
        return compare(seed, runs_dir)


def claim_core(cores: Any) -> None:
    set_cpu_affinity([cores.get()])


def main() -> None:
    context = multiprocessing.get_context("spawn")
    cores = context.SimpleQueue()
    for core in get_cores():
        cores.put(core)
    rows = []
    with ProcessPoolExecutor(len(get_cores()), context, claim_core, (cores,)) as pool:
        for name, compare, seed_count in ("3-step SAC", compare_sac, 5), ("D4PG's atoms", compare_d4pg, 20):
            futures = [pool.submit(run_comparison, compare, seed) for seed in range(1, seed_count + 1)]
            simplified, exact = np.array([future.result() for future in futures]).T
            row = {"Simplification": name, "Seeds": seed_count}
            row |= {"Ours": format_mean_and_std(simplified), "Exact": format_mean_and_std(exact)}
            rows.append(row | {"Difference per seed": format_mean_and_std(simplified - exact)})
            print(rows[-1], flush=True)
    save_results(RESULTS / "ablations.json", "ablations", rows)


if __name__ == "__main__":
    main()
