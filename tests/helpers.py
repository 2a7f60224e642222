"""Running a script, and reading what it wrote."""

import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl.__main__ import main
from cleanrl.tools._curves import Curve

ROOT = Path(__file__).parent.parent
TORCH = ["ddpg", "td3", "sac", "ppo"]
JAX = [f"{name}_jax" for name in TORCH]
TD7 = ["td7", "td7_jax"]
ALL = [*TORCH, *JAX, "d4pg_jax", *TD7]
PPO = ["ppo", "ppo_jax"]
OFF_POLICY = [name for name in ALL if name not in PPO]


def for_scripts(*names):
    return pytest.mark.parametrize("script", names, indirect=True)


def slow_except(*names, among=ALL):
    """Run a test on these scripts by default, and on the others with `pytest -m slow`."""
    return for_scripts(*(name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in among))


for_runtime = for_scripts("td3")  # the runtime is shared, so one script exercises it
for_most_scripts = slow_except(*TORCH, "ppo_jax")  # an off-policy JAX script takes seconds to compile
for_both_backends = for_scripts("td3", "ppo_jax")


def load_script(name):
    if name == "playground":
        pytest.importorskip("mujoco_playground")
        return importlib.import_module("cleanrl.ppo_playground_jax")
    algorithm = name.removesuffix("_jax")
    return importlib.import_module(f"cleanrl.{algorithm}_continuous_action" + name.removeprefix(algorithm))


def get_algorithm(script):
    return script.SCRIPT["name"].split("_")[0]


def is_jax(script):
    return script.SCRIPT["framework"] == "jax"


def make_short_argv(script, **flags):
    """A command line for a short run with tiny networks, which ends well past its first update."""
    base = dict(env_id="toy_envs:Target-v0", total_timesteps=120, hidden_sizes=(8, 8), eval_episodes=2, cuda=False)
    if get_algorithm(script) == "ppo":
        base |= dict(num_steps=16, num_minibatches=2, update_epochs=2)
    else:
        base |= dict(learning_starts=20, batch_size=32, buffer_size=1000, num_envs=1, async_envs=False)
    if get_algorithm(script) == "td7":  # test_td7.py covers the schedule with policy checkpoints
        base |= dict(policy_checkpoints=False, target_network_frequency=10)
    return format_argv(**base | flags)


def format_argv(**flags):
    words = []
    for name, value in flags.items():
        words.append(("--no-" if value is False else "--") + name.replace("_", "-"))
        if not isinstance(value, bool):
            value = json.dumps(value) if isinstance(value, dict) else value
            words += map(str, value if isinstance(value, tuple) else [value])
    return words


def run_training(script, argv, stop_at=None, step_hook=None, **options):
    """Train in this process, and return the live components. The step after `stop_at` sends SIGTERM."""
    result = SimpleNamespace(signalled=False)

    def on_step(run):
        result.run = run
        if step_hook is not None:
            step_hook(run)
        if stop_at is not None and run.envs.global_step > stop_at and not result.signalled:
            result.signalled = True
            signal.raise_signal(signal.SIGTERM)

    if stop_at is None:
        result.summary = script.train(script.parse_args(argv), on_step, **options)
        result.directory = Path(result.summary["run_dir"])
    else:
        with pytest.raises(SystemExit, match="143"):
            script.train(script.parse_args(argv), on_step, **options)
        result.directory = result.run.directory
    if hasattr(result, "run"):
        vars(result).update(result.run.components)
    return result


def train(script, stop_at=None, step_hook=None, options=None, **flags):
    return run_training(script, make_short_argv(script, **flags), stop_at, step_hook, **options or {})


def resume(script, directory, stop_at=None, **flags):
    return run_training(script, format_argv(resume=directory, **flags), stop_at)


def select_live_action(result, obs):
    """The trained agent's noise-free action for a batch of flat raw observations, as the env would get it."""
    return result.envs.description.clip_action(result.run.policy_writer.select_env_action(np.asarray(obs, float)))


def run_tool(*words):
    main([str(word) for word in words])


def run_eval(capsys, *words):
    capsys.readouterr()
    run_tool("eval", *words, "--json")
    return json.loads(capsys.readouterr().out)


def run_python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def get_venv_environment():
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def get_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def get_error_line(result):
    """The one line that a failed command printed."""
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def get_only_run(parent="runs"):
    [directory] = Path(parent).iterdir()
    return directory


def read_checkpoint(directory):
    return load_file(Path(directory, "checkpoint.safetensors"))


def find_differences(first_directory, second_directory):
    """The keys in which two checkpoints differ by as much as a bit.

    The state of the global generators is excluded, because that of envs in worker processes is not the parent's.
    """
    first, second = read_checkpoint(first_directory), read_checkpoint(second_directory)
    common = {key for key in first.keys() & second.keys() if first[key].tobytes() == second[key].tobytes()}
    return sorted((first.keys() | second.keys()) - common - {"global_generators"})


def read_scalars(directory):
    """Each tag's (step, value) pairs, as TensorBoard reads them."""
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def read_reproducible_scalars(directory):
    return {tag: points for tag, points in read_scalars(directory).items() if tag != "charts/SPS"}


def make_curve(steps, values, **flags):
    args = dict(env_id="A-v0", env_kwargs={}, exp_name="x", seed=1, total_timesteps=100, gamma=0.99) | flags
    return Curve(args, np.array(steps, float), np.array(steps, float), np.array(values, float))
