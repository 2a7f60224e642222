"""One trainer of wall_clock.py, which trains in timed turns as worker.py does, and then saves its learning curve."""

import importlib
import json
import sys
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from record import describe_setting
from worker import TurnTimer

from cleanrl import load_policy
from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.evaluation import evaluate_policy
from cleanrl.tools._curves import RETURN_TAG, Curve, read_curve, write_compact_curve

type Outcome = tuple[Curve, float, Callable[..., Any]]  # the training episodes, the seconds taken and `predict`


def train_preset(module_name: str, env_id: str, seed: int, length_fraction: float, turns: TurnTimer) -> Outcome:
    step_seconds = {}

    def record_time(run: Any) -> None:
        turns(run.envs.global_step)
        step_seconds[run.envs.global_step] = turns.read_seconds()

    script: Any = importlib.import_module(module_name)
    total_timesteps = round(length_fraction * script.FAST["total_timesteps"])
    flags = dict(env_id=env_id, seed=seed, total_timesteps=total_timesteps, cuda=False)
    run_directory = Path(script.train(script.Args(**script.FAST | flags), step_hook=record_time)["run_dir"])
    curve = read_curve(run_directory, RETURN_TAG)
    curve.seconds = np.interp(curve.steps, list(step_seconds), list(step_seconds.values()))
    return curve, max(step_seconds.values()), load_policy(run_directory).predict


def train_peer(module_name: str, env_id: str, seed: int, turns: TurnTimer) -> Outcome:
    model = importlib.import_module(module_name).SAC("MlpPolicy", env_id, seed=seed, device="cpu")
    points: list[tuple[int, float, float]] = []

    def record_episodes(variables: dict[str, Any], _: Any) -> bool:
        turns(model.num_timesteps)
        returns = [info["episode"]["r"] for info in variables["infos"] if "episode" in info]
        points.extend((model.num_timesteps, turns.read_seconds(), value) for value in returns)
        return True

    with suppress(SystemExit):  # raised once there are no more turns
        model.learn(10**9, record_episodes)
    flags = dict(env_id=env_id, env_kwargs={}, seed=seed, total_timesteps=model.num_timesteps)
    source = dict(run_id=uuid.uuid4().hex, script=module_name, versions=describe_setting()["versions"], commit=[])
    steps, seconds, returns = np.array(points).T
    return Curve(flags, steps, seconds, returns, source), turns.earlier_seconds, model.predict


def compute_eval_return(predict: Callable[..., Any], env_id: str) -> float:
    with closing(EnvFactory(env_id, {}).make_env()) as env:
        evaluation = evaluate_policy(
            env, lambda obs: predict(obs, deterministic=True)[0], first_seed=1000, episode_count=10
        )
    return float(np.mean(evaluation.returns))


def main(name: str, module_name: str, env_id: str, seed: int, length_fraction: float, curve_path: str) -> None:
    """The last answer has a `row` for the table."""
    turns = TurnTimer(first_update=0, period=1)
    turns(0)  # so that the framework's import and compilation fall within this trainer's turns
    if module_name.startswith("cleanrl."):
        curve, seconds, predict = train_preset(module_name, env_id, seed, length_fraction, turns)
    else:
        curve, seconds, predict = train_peer(module_name, env_id, seed, turns)

    curve.args["exp_name"] = name
    curve.source["hardware"] = [describe_setting()["hardware"]]
    write_compact_curve(curve, RETURN_TAG, Path(curve_path))
    step_count = curve.args["total_timesteps"]
    row = {"Trainer": name, "Env": env_id, "Minutes": f"{seconds / 60:.1f}", "Steps": f"{step_count:,}"}
    turns.send_answer(step_count, row=row | {"Evaluation return": round(compute_eval_return(predict, env_id))})


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
