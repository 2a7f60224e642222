"""Memory and time to hold, save and load a million Humanoid transitions: `python benchmark/storage.py`. Linux only."""

import importlib
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from record import RESULTS, save_results
from worker import fill_replay_buffer

from cleanrl.runtime.checkpoint import load_checkpoint
from cleanrl.runtime.files import ArrayFile, write_arrays
from cleanrl.runtime.state import save_value

TRANSITION_COUNT = 1_000_000


def get_peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_ours(name: str, directory: str, loading: bool) -> tuple[float, int]:
    script: Any = importlib.import_module(f"cleanrl.{name}")
    args = script.Args(env_id="Humanoid-v5", cuda=False, runs_dir=directory)
    path = Path(directory, "checkpoint.safetensors")
    with script.Run(args, script.SCRIPT) as run, script.use_device(args) as device:
        envs = run.envs
        agent = script.TD3(args, envs.obs_size, envs.low, envs.high, device)
        before = get_peak_memory()
        replay_buffer = script.ReplayBuffer(args, envs.obs_size, envs.action_size, device)
        if not loading:
            fill_replay_buffer(replay_buffer)
        components = dict(agent=agent, replay_buffer=replay_buffer)
        start = time.perf_counter()
        if loading:
            load_checkpoint(ArrayFile(path, "cannot load"), components)
        else:
            write_arrays(path, save_value(components, ""), run.config)
        assert replay_buffer.read_storage()[TRANSITION_COUNT - 1].any()
        return time.perf_counter() - start, get_peak_memory() - before


def measure_peer(_: str, directory: str, loading: bool) -> tuple[float, int]:
    from stable_baselines3 import TD3

    model: Any = TD3("MlpPolicy", "Humanoid-v5", buffer_size=TRANSITION_COUNT, device="cpu")
    before, buffer = get_peak_memory(), model.replay_buffer
    for array in () if loading else (buffer.observations, buffer.next_observations, buffer.actions):
        array[:] = 1
    start = time.perf_counter()
    (model.load_replay_buffer if loading else model.save_replay_buffer)(Path(directory, "buffer"))
    return time.perf_counter() - start, get_peak_memory() - before


if __name__ == "__main__":
    rows = []
    for name in "td3_continuous_action", "td3_continuous_action_jax", "SB3":
        measure = measure_peer if name == "SB3" else measure_ours
        row: dict[str, Any] = {"Trainer": name}
        with TemporaryDirectory() as directory:
            for job in "Save", "Load":  # each in a new process, whose peak is its own
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, memory = pool.submit(measure, name, directory, job == "Load").result()
                row |= {f"{job}, s": round(seconds, 1), f"{job}, peak GB": round(memory / 1e9, 2)}
        print(row)
        rows.append(row)
    save_results(RESULTS / "other.json", "storage", rows)
