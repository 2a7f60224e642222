"""Stopping, resuming, and what survives a fault."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from agents import set_output
from filelock import FileLock
from helpers import (
    TORCH,
    find_differences,
    for_both_backends,
    for_runtime,
    get_algorithm,
    get_error_line,
    load_script,
    make_short_argv,
    read_checkpoint,
    read_reproducible_scalars,
    resume,
    run_eval,
    run_python,
    slow_except,
    train,
)

from cleanrl import load_policy


def test_resume_is_exact(script):
    flags = dict(env_id="Hopper-v5", num_envs=3, total_timesteps=400, normalize_obs=True, normalize_reward=True)
    flags |= dict(n_step=3, buffer_size=100) if hasattr(script, "ReplayBuffer") else {}
    uninterrupted, stopped = train(script, **flags), train(script, stop_at=130, **flags)
    assert len(set(stopped.envs.episode_lengths)) > 1, "the envs should be at different points of their episodes"
    resume(script, stopped.directory, stop_at=290)
    resumed = resume(script, stopped.directory)
    assert not find_differences(uninterrupted.directory, resumed.directory)
    assert resumed.summary["eval_return"] == uninterrupted.summary["eval_return"]
    assert read_reproducible_scalars(resumed.directory) == read_reproducible_scalars(uninterrupted.directory)


@slow_except("td3", among=["td3", "ppo_jax"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_the_whole_process_group_saves_an_exact_state(script, number):
    flags = dict(env_id="Pendulum-v1", num_envs=2, total_timesteps=6000)
    flags |= dict(updates_per_step=0.2) if get_algorithm(script) == "td3" else {}
    command = [sys.executable, script.__file__, *make_short_argv(script, async_envs=True, runs_dir="cut", **flags)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        while process.poll() is None and not any(b"episodic" in x.read_bytes() for x in Path().glob("cut/*/events*")):
            time.sleep(0.01)
        os.killpg(process.pid, number)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (128 + number, "") and "--resume cut/" in out
    [directory] = Path("cut").iterdir()
    assert read_checkpoint(directory)["envs/global_step"] < 6000
    assert not find_differences(train(script, **flags).directory, resume(script, directory, async_envs=False).directory)


@for_both_backends
def test_points_past_the_checkpoint_are_dropped_after_a_kill(script):
    stopped = train(script, stop_at=60, total_timesteps=240)
    early = (stopped.directory / "checkpoint.safetensors").read_bytes()
    expected = read_reproducible_scalars(resume(script, stopped.directory).directory)
    (stopped.directory / "checkpoint.safetensors").write_bytes(early)
    assert read_reproducible_scalars(resume(script, stopped.directory).directory) == expected


@for_both_backends
def test_larger_budget_extends_a_finished_run(script):
    flags = dict(anneal_lr=False) if hasattr(script, "Rollout") else {}
    extended = resume(script, train(script, **flags).directory, total_timesteps=200)
    assert not find_differences(extended.directory, train(script, total_timesteps=200, **flags).directory)
    assert json.loads((extended.directory / "config.json").read_text())["args"]["total_timesteps"] == 200


@for_both_backends
def test_resume_warns_when_replay_diverges(script, capsys):
    stopped = train(script, env_id="toy_envs:Unrepeatable-v0", stop_at=60)
    assert resume(script, stopped.directory).summary["global_step"] == 120
    assert "not exact" in capsys.readouterr().out


@slow_except("td3", among=["td3", "ppo_jax"])
@pytest.mark.parametrize("disposition", ["SIG_IGN", "SIG_DFL"])
def test_failed_save_keeps_checkpoint(script, disposition):
    # Past this limit on file size a write fails, as on a full disk. With SIG_DFL it kills the process on the spot.
    directory = train(script, stop_at=40, hidden_sizes=(64, 64)).directory
    original = (directory / "checkpoint.safetensors").read_bytes()
    program = f"""
import resource, runpy, signal
signal.signal(signal.SIGXFSZ, signal.{disposition})
resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
runpy.run_path({script.__file__!r}, run_name="__main__")"""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    result = run_python("-B", "-c", program, "--resume", directory, env=environment)
    if disposition == "SIG_IGN":
        assert "checkpoint.safetensors: check the directory and the disk" in get_error_line(result)
        assert load_policy(directory).config["global_step"] == 120  # it is smaller, and is written first
    else:
        assert result.returncode == -signal.SIGXFSZ and list(directory.glob(".tmp*"))
    assert (directory / "checkpoint.safetensors").read_bytes() == original
    assert not find_differences(resume(script, directory).directory, train(script, hidden_sizes=(64, 64)).directory)
    assert not list(directory.glob(".tmp*"))


@for_both_backends
@pytest.mark.parametrize("field", ["observation", "reward"])
def test_nan_from_the_env_saves_the_previous_step(script, field):
    with pytest.raises(script.RunError, match=f"step 50: the {field} is not finite"):
        train(script, env_id="toy_envs:Faulty-v0", env_kwargs={"fault": field}, checkpoint_frequency=20)
    [directory] = Path("runs").iterdir()
    assert np.isfinite(load_policy(directory).predict([0, 0])[0]).all()
    assert load_policy(directory).config["global_step"] == read_checkpoint(directory)["envs/global_step"] == 49
    assert resume(script, directory, total_timesteps=55).summary["global_step"] == 55


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@slow_except(*TORCH, "td3_jax", "ppo_jax")
def test_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(script):
    if "d4pg" in script.__name__ or "td7" in script.__name__:
        flags = dict(learning_rate=1e30)  # no reward can overflow a cross-entropy or a Huber loss
    else:
        flags = dict(env_id="toy_envs:Faulty-v0", env_kwargs={"fault": "huge"}, normalize_reward=False)
    with pytest.raises(script.RunError, match=r"step \d+: (\w+_loss|the loss of an earlier update) is not finite"):
        train(script, checkpoint_frequency=20, **flags)
    [directory] = Path("runs").iterdir()
    non_finite_keys = {key for key, array in read_checkpoint(directory).items() if not np.isfinite(array).all()}
    assert non_finite_keys <= {"assessment/best_return", "assessment/worst_return"}  # TD7's start as infinities


@for_both_backends
@pytest.mark.parametrize(
    ("flag", "value"), [("gamma", 0.99), ("hidden_sizes", (4,)), ("env_id", "Hopper-v5"), ("total_timesteps", 100)]
)
def test_contradicting_flags_are_refused_by_name(script, flag, value):
    directory = train(script, gamma=0.9).directory
    before = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(script.RunError, match=f"--{flag.replace('_', '-')}"):
        resume(script, directory, **{flag: value})
    assert {path: path.read_bytes() for path in directory.iterdir()} == before
    assert resume(script, directory, gamma=0.9).summary["global_step"] == 120


@for_runtime
@pytest.mark.parametrize(
    "corrupt", [lambda x: x[:-9], lambda x: b"", lambda x: x[:-99] + bytes([x[-99] ^ 1]) + x[-98:]]
)
def test_corrupt_checkpoint_is_refused(script, corrupt):
    path = train(script, stop_at=60).directory / "checkpoint.safetensors"
    content = corrupt(path.read_bytes())
    path.write_bytes(content)
    with pytest.raises(script.RunError, match="corrupt"):
        resume(script, path.parent)
    assert path.read_bytes() == content


@for_runtime
def test_wrong_directory_script_or_checkpoint_is_refused(script):
    directory, other = train(script, stop_at=60).directory, train(script, env_id="Pendulum-v1").directory
    with pytest.raises(script.RunError, match=f"written by {script.SCRIPT['name']}.py"):
        resume(load_script("sac"), directory)
    with pytest.raises(script.RunError, match="run directory"):
        resume(script, "nowhere")
    with FileLock(directory / ".lock"), pytest.raises(script.RunError, match="another process"):
        resume(script, directory)
    shutil.copy(other / "checkpoint.safetensors", directory)
    with pytest.raises(script.RunError, match="run_id mismatch"):
        resume(script, directory)


@for_both_backends
def test_resume_without_flock_names_a_stale_lock(script):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        directory = train(script, stop_at=60).directory
        (directory / ".lock").write_text(f"{os.getpid()}\nanother-host\n")
        with pytest.raises(script.RunError, match=r"if none is, delete .*\.lock"):
            resume(script, directory)
        (directory / ".lock").unlink()
        assert resume(script, directory).summary["global_step"] == 120


@for_runtime
def test_resume_reports_a_changed_library_version(script, monkeypatch, capsys):
    directory = train(script, stop_at=60).directory
    monkeypatch.setattr("cleanrl.runtime.run.version", lambda package: "99")
    resume(script, directory)
    assert f"numpy changed from {np.__version__} to 99" in capsys.readouterr().out


@for_both_backends
def test_extension_keeps_the_finished_policy_and_summary(script, capsys):
    result = train(script)
    directory = result.directory
    policy_bytes = (directory / "policy.safetensors").read_bytes()
    resume(script, directory, total_timesteps=300, stop_at=200)
    assert (directory / "policy-120.safetensors").read_bytes() == policy_bytes
    assert json.loads((directory / "summary-120.json").read_text()) == result.summary
    assert not (directory / "summary.json").exists()
    report = run_eval(capsys, directory)
    assert (report["global_step"], report["finished"]) == (201, False)


@for_both_backends
@pytest.mark.parametrize("eval_frequency", [0, 100])
def test_best_policy_survives_a_collapse_and_a_resume(script, eval_frequency, capsys):
    def collapse_policy(run):
        if run.envs.global_step >= 350:
            set_output(run.components["agent"], [-9, 9, -9])

    flags = dict(total_timesteps=600, eval_frequency=eval_frequency, env_kwargs={"ends": 0})
    directory = train(script, stop_at=450, step_hook=collapse_policy, **flags).directory
    final_return = resume(script, directory).summary["eval_return"]
    best = run_eval(capsys, directory / "best_policy.safetensors")
    assert best["global_step"] < 350 and best["mean"] > -30 and final_return < -100
