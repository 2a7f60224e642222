"""Time `predict` and the `cleanrl` command: `python benchmark/tool_times.py`."""

import json
import shutil
import subprocess
import sys
import timeit
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from record import RESULTS, save_results
from stable_baselines3 import TD3
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from cleanrl import load_policy
from cleanrl import td3_continuous_action as script


def time_command(*words: object) -> float:
    argv = [sys.executable, "-m", "cleanrl", *map(str, words)]
    return median(timeit.repeat(lambda: subprocess.run(argv, check=True, capture_output=True), number=1, repeat=3))


def make_long_runs(run: Path, directory: Path) -> None:
    """A hundred runs with as many events as a million TD3 steps write, at 200 steps an episode."""
    rng, log = np.random.default_rng(0), directory.with_name("events.out.tfevents.0")
    with log.open("wb") as file:
        writer: Any = RecordWriter(file)
        writer.write(Event(wall_time=1, step=1, session_log={"status": "START"}).SerializeToString())
        for step in range(100, 1_000_001, 100):
            for tags in [[f"losses/value{i}" for i in range(7)], ["charts/episodic_return"]][: 1 + (step % 200 == 0)]:
                values = [{"tag": tag, "simple_value": rng.normal(step)} for tag in tags]
                writer.write(Event(wall_time=step, step=step, summary={"value": values}).SerializeToString())
    config = json.loads((run / "config.json").read_text())
    for i in range(100):
        (directory / str(i)).mkdir(parents=True)
        shutil.copy(log, directory / str(i))
        config["args"] |= {"env_id": f"Env{i % 5}-v0", "exp_name": f"experiment{i % 4}"}
        config["args"]["seed"] = i
        (directory / str(i) / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        args = script.Args(env_id="Hopper-v5", total_timesteps=300, learning_starts=200, runs_dir=directory)
        run, obs = Path(script.train(args)["run_dir"]), np.zeros(11)
        policies: Any = load_policy(run), TD3("MlpPolicy", "Hopper-v5", policy_kwargs={"net_arch": [256, 256]})
        turns = [[timeit.timeit(lambda p=p: p.predict(obs), number=1000) for p in policies] for _ in range(9)]  # type: ignore[misc]
        ours, peer = 1000 * np.median(turns, 0)
        make_long_runs(run, Path(directory, "long"))
        evaluating = time_command("eval", run, "--episodes", 1)
        plotting = time_command("plot", Path(directory, "long"), "--output", run / "curves.png")
    rows = {
        "`predict`, one observation": f"{ours:.0f} µs; SB3 {peer:.0f} µs ({peer / ours:.1f}×)",
        "`cleanrl eval`, from start to the end of one short Hopper episode": f"{evaluating:.2f} s",
        "`cleanrl plot`, 100 runs of a million steps": f"{plotting:.1f} s",
    }
    print(*rows.items(), sep="\n")
    save_results(RESULTS / "other.json", "tools", [{"Job": job, "Time": time} for job, time in rows.items()])
