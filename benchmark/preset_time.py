"""How long `--preset fast` takes, beside a million default steps of SBX: `python benchmark/preset_time.py`.

The trainers take turns, as in speed.py, and each one's whole run is projected from its steady rate.
"""

import importlib
from contextlib import ExitStack
from statistics import median

from record import RESULTS, save_results
from turns import BenchmarkWorker


def measure_speed(algorithm: str, env_id: str) -> dict[str, str]:
    preset = importlib.import_module(f"cleanrl.{algorithm}_continuous_action_jax").FAST
    preset = {name: value for name, value in preset.items() if name != "learning_starts"}  # worker.py sets it
    entries = {"SBX": ("sbx", dict(num_envs=1, total_timesteps=10**6)), "JAX": ("jax", preset)}
    entries["PyTorch"] = "torch", preset
    with ExitStack() as stack:
        trainers = []
        for library, flags in entries.values():
            trainers.append(
                BenchmarkWorker(stack, library=library, algorithm=algorithm, flags=flags | {"env_id": env_id})
            )
            trainers[-1].wait_until_ready()
        rates = zip(*([trainer.run_turn(1.5) for trainer in trainers] for _ in range(3)), strict=True)
        seconds = {
            name: trainer.first_update + flags["total_timesteps"] / median(series)
            for (name, (_, flags)), trainer, series in zip(entries.items(), trainers, rates, strict=True)
        }
    peer = seconds.pop("SBX")
    ours = {f"{name} preset": f"{time / 60:.1f} min ({peer / time:.1f}×)" for name, time in seconds.items()}
    return {"Algorithm": algorithm.upper(), "Env": env_id, "SBX, a million steps": f"{peer / 60:.0f} min"} | ours


if __name__ == "__main__":
    rows = []
    for algorithm in "td3", "sac", "ppo":
        for env_id in "HalfCheetah-v4", "Walker2d-v4":
            rows.append(measure_speed(algorithm, env_id))
            print(*rows[-1].values(), sep="  ", flush=True)
    save_results(RESULTS / "preset.json", "preset", rows)
