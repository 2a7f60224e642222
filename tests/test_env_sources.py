"""Unregistered envs, wrappers and factories, in training, on a resume and in the tools."""

import json
import shutil
from pathlib import Path

import pytest
import task_envs
from helpers import find_differences, for_runtime, resume, run_eval, run_tool, run_training, slow_except, train

from cleanrl.runtime.files import ArrayFile, write_arrays
from cleanrl.runtime.references import parse_wrapper

WRAPPERS = ("task_envs:ConstantReward(value=3)", "task_envs:scale_reward(factor=0.5)", "TimeLimit(4)")


@for_runtime
@pytest.mark.parametrize(
    ("flags", "expected_return"),
    [
        (dict(env_id="task_envs:make_paying_env", env_kwargs={"value": 5}), 50),
        (dict(env_id="task_envs:make_paying_env", env_kwargs={"max_episode_steps": 3}), 6),
        (dict(env_id="task_envs:Plain", env_wrappers=WRAPPERS), 6),
        (dict(env_id="task_envs:Plain", env_wrappers=WRAPPERS, async_envs=True), 6),
    ],
)
def test_run_remembers_its_env(script, flags, expected_return, capsys):
    result = resume(script, train(script, stop_at=63, **flags).directory)
    assert result.summary["eval_return"] == run_eval(capsys, result.directory)["mean"] == expected_return
    assert not find_differences(result.directory, train(script, **flags | dict(async_envs=False)).directory)


@for_runtime
def test_tools_can_replace_the_wrappers_and_report_separates_them(script, capsys):
    directory = train(script, env_id="task_envs:make_paying_env", env_wrappers="TimeLimit(4)").directory
    assert run_eval(capsys, directory, "--env-wrappers")["mean"] == 20
    assert run_eval(capsys, directory, "--env-wrappers", "gymnasium.wrappers.TimeLimit(1)")["mean"] == 2
    train(script, env_id="task_envs:make_paying_env")
    capsys.readouterr()
    run_tool("report", "runs")
    assert [row.split(" | ")[4] for row in capsys.readouterr().out.splitlines()[2:]] == ["20", "8"]


@slow_except("td3", "ppo")
def test_importable_factory_is_remembered(script, capsys):
    result = train(script, options=dict(env_factory=task_envs.make_paying_env))
    assert result.directory.name.startswith("task_envs-make_paying_env__")
    assert result.summary["eval_return"] == run_eval(capsys, result.directory)["mean"] == 20


@for_runtime
def test_anonymous_factory_works_in_workers_and_the_tools_say_what_to_pass(script, capsys):
    options = dict(env_factory=lambda: task_envs.make_paying_env(7))
    directory = train(script, stop_at=60, async_envs=True, options=options).directory
    with pytest.raises(SystemExit, match="made by <lambda>.*pass --env-id module:function"):
        run_tool("eval", directory)
    with pytest.raises(script.RunError, match="env_factory="):
        resume(script, directory)
    assert run_eval(capsys, directory, "--env-id", "task_envs:make_paying_env")["mean"] == 20
    assert run_training(script, ["--resume", str(directory), "--no-async-envs"], **options).summary["eval_return"] == 70


@for_runtime
def test_own_class_is_not_mistaken_for_gymnasiums_env_of_that_name(script, monkeypatch):
    monkeypatch.setattr(task_envs, "Reacher", task_envs.make_paying_env, raising=False)
    assert train(script, env_id="task_envs:Reacher").summary["eval_return"] == 20
    assert train(script, env_id="toy_envs:Counter").summary["eval_return"] == 3  # the time limit of Counter-v0


@for_runtime
def test_factory_that_returns_one_instance_is_refused(script):
    env = task_envs.Plain()
    with pytest.raises(script.RunError, match="returned one env twice"):
        train(script, num_envs=2, options=dict(env_factory=lambda: env))


def test_wrapper_arguments_are_literals():
    reference = parse_wrapper(" my.module:Wrapper(-1, sizes=(2, 3), name='a)b') ")
    assert reference == ("my.module", "Wrapper", [-1], {"sizes": (2, 3), "name": "a)b"})


@for_runtime
@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("TimeLimit(open('created', 'w'))", "not a literal"),
        ("TimeLimit(**{})", "--env-wrappers takes"),
        ("TimeLimit(1)(2)", "--env-wrappers takes"),
        ("TimeLimit(1", "parentheses"),
        ("TimeLimit(steps=1)", "wrong arguments for TimeLimit"),
        ("task_envs:Absent", "cannot import task_envs:Absent"),
        ("NormalizeObservation", "use --normalize-obs"),
        ("task_envs:ConstantReward(api_key='abc')", "credential"),
    ],
)
def test_bad_wrapper_is_refused_before_anything_is_written(script, wrapper, message, tmp_path):
    with pytest.raises(script.RunError, match=message):
        train(script, env_wrappers=wrapper)
    assert not list(tmp_path.iterdir())


@for_runtime
@pytest.mark.parametrize(
    "flags",
    [
        dict(env_id="os:mkdir", env_kwargs={"path": "created"}),
        dict(env_id="os:makedirs", env_kwargs={"name": "created"}),
        dict(env_id="logging:FileHandler", env_kwargs={"filename": "created"}),
        dict(env_wrappers=["logging:FileHandler()"]),
        dict(env_wrappers=["download.wrappers:ConstantReward"]),
    ],
)
def test_downloaded_run_cannot_call_other_code(script, flags):
    directory = Path(shutil.move(train(script).directory, "download"))
    (directory / "wrappers.py").write_text("open('created', 'w')")
    policy = ArrayFile(directory / "policy.safetensors", "")
    config = policy.config | {"args": policy.config["args"] | flags}
    write_arrays(policy.path, dict(policy), config)
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match="if you trust that directory"):
        run_tool("eval", directory)
    with pytest.raises(script.RunError, match="if you trust that directory"):
        resume(script, directory)
    assert not Path("created").exists()
