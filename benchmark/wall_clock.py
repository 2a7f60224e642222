"""Return against wall-clock time, for the presets and the peers' SAC: `python benchmark/wall_clock.py`.

Each trainer has its own process. They run one at a time in short turns, so that a slow period of the machine affects
all equally. The peers use their defaults, and stop when the last preset has finished.
"""

import itertools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tyro
from record import RESULTS, save_results
from turns import BenchmarkWorker

PRESETS = {
    "TD7 JAX --preset fast": "cleanrl.td7_continuous_action_jax",
    "SAC JAX --preset fast": "cleanrl.sac_continuous_action_jax",
}
PEERS = {"SBX SAC": "sbx", "Stable-Baselines3 SAC": "stable_baselines3"}
TURN_SECONDS = 5


def is_training(worker: BenchmarkWorker) -> bool:
    return "row" not in worker.answers[0]


def run_in_turns(workers: dict[str, BenchmarkWorker]) -> None:
    for worker in workers.values():
        worker.read_rate()  # waits until the process has started
    for target_seconds in itertools.count(TURN_SECONDS, TURN_SECONDS):
        if not any(is_training(workers[name]) for name in PRESETS):
            break
        for worker in filter(is_training, workers.values()):
            worker.run_turn(target_seconds - worker.answers[0]["seconds"])  # an overrun shortens the next turns
    for name in PEERS:
        workers[name].end_turns()
        workers[name].read_rate()  # waits for the evaluation


def main(
    env_id: str = "HalfCheetah-v4", seed: int = 23, length_fraction: float = 1.0, output_directory: Path = RESULTS
) -> None:
    """Writes wall_clock.json, and a compact curve per trainer in curves/wall-clock for `cleanrl plot --x time`.

    Args:
        env_id: The env.
        seed: The seed of every trainer.
        length_fraction: Scales the presets' numbers of steps, and so every trainer's time.
        output_directory: Where the results go.
    """
    curves_directory = output_directory.resolve() / "curves/wall-clock"
    curves_directory.mkdir(parents=True, exist_ok=True)
    job: dict[str, Any] = dict(env_id=env_id, seed=seed, length_fraction=length_fraction)
    with ExitStack() as stack:
        workers = {
            name: BenchmarkWorker(
                stack,
                program="wall_clock_worker.py",
                name=name,
                module_name=module_name,
                curve_path=str(curves_directory / f"{module_name.removeprefix('cleanrl.')}.curve.json"),
                **job,
            )
            for name, module_name in (PRESETS | PEERS).items()
        }
        run_in_turns(workers)
    rows = [worker.answers[0]["row"] for worker in workers.values()]
    print(*rows, sep="\n")
    save_results(output_directory / "wall_clock.json", "wall_clock", rows)


if __name__ == "__main__":
    tyro.cli(main)
