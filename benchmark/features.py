"""Time each env feature on and off, in turn: `python benchmark/features.py`. It needs the envpool extra."""

from statistics import median
from typing import Any, NamedTuple

import tyro
from record import RESULTS, save_results
from turns import compute_median_ratio, measure_jobs


class Comparison(NamedTuple):
    library: str
    algorithm: str
    flags: dict[str, Any]
    features: dict[str, dict[str, Any]]  # the flags that each adds


def compare_collection(env_id: str) -> Comparison:
    """TD3's warm-up, which collects and stores random steps without an update."""
    flags = {"env_id": env_id, "num_envs": 16, "learning_starts": 10**8, "buffer_size": 50_000}
    return Comparison("torch", "td3", flags, {"`--async-envs`": {"async_envs": True}})


def compare_batches(library: str) -> Comparison:
    flags = {"env_id": "HalfCheetah-v4", "num_envs": 64, "num_steps": 128}
    features: Any = {"`--async-envs`": {"async_envs": True}, "EnvPool": {"env_id": "envpool:HalfCheetah-v4"}}
    return Comparison(library, "ppo", flags, features)


STEP_FEATURES: dict[str, dict[str, Any]] = {
    "`--env-wrappers TimeLimit(1000)`": {"env_wrappers": ["TimeLimit(1000)"]},
    "`--log-info`, two keys": {"log_info": ["x_velocity", "reward_ctrl"]},
}
COMPARISONS = {
    **{
        f"collection, 16 {name}": compare_collection(name)
        for name in ("Pendulum-v1", "Hopper-v5", "Ant-v5", "Humanoid-v5")
    },
    "PPO PyTorch, 64 HalfCheetah-v4": compare_batches("torch"),
    "PPO JAX, 64 HalfCheetah-v4": compare_batches("jax"),
    "PPO JAX, 1 HalfCheetah-v4": Comparison("jax", "ppo", {"env_id": "HalfCheetah-v4", "num_envs": 1}, STEP_FEATURES),
    "TD3 PyTorch, 1 HalfCheetah-v4": Comparison(
        "torch", "td3", {"env_id": "HalfCheetah-v4", "num_envs": 1}, {"`--overlap`": {"overlap": True}}
    ),
}


def main(turns: int = 15, seconds: float = 0.4) -> None:
    rows = []
    for name, (library, algorithm, flags, features) in COMPARISONS.items():
        jobs = [dict(library=library, algorithm=algorithm, flags=flags | added) for added in ({}, *features.values())]
        baseline, *rates = measure_jobs(jobs, turns, seconds)
        for feature, series in zip(features, rates, strict=True):
            row = {
                "Work": name,
                "Feature": feature,
                "Off, steps/s": round(median(baseline)),
                "On": round(median(series)),
            }
            rows.append(row | {"Ratio": f"{compute_median_ratio(series, baseline):.2f}"})
            print(rows[-1], flush=True)
    save_results(RESULTS / "features.json", "features", rows)


if __name__ == "__main__":
    tyro.cli(main)
