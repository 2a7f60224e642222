"""The scripts as programs: flags, errors, logs and files."""

import functools
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    ALL,
    find_differences,
    for_both_backends,
    for_runtime,
    for_scripts,
    get_algorithm,
    get_error_line,
    get_only_run,
    load_script,
    make_short_argv,
    read_scalars,
    resume,
    run_python,
    train,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cleanrl.runtime.files import write_arrays
from cleanrl.runtime.torch_backend import use_deterministic_algorithms

LEARNING_FLAGS = dict(
    env_id="toy_envs:Endless-v0", total_timesteps=150, num_envs=2, hidden_sizes=(8, 4), learning_rate=0.01, gamma=0.5,
    tau=0.5, buffer_size=30, batch_size=33, learning_starts=30, updates_per_step=0.5, n_step=2, policy_frequency=3,
    exploration_noise=0.3, policy_noise=0.1, noise_clip=0.1, exploration="ou", policy_lr=0.01, q_lr=0.01,
    target_network_frequency=3, autotune=False, alpha=0.5, gae_lambda=0.5, initial_std=0.5, num_steps=32,
    num_minibatches=4, update_epochs=3, norm_adv=False, clip_coef=0.0001, clip_vloss=False, ent_coef=0.1, vf_coef=0.1,
    max_grad_norm=1e-4, target_kl=1e-12, obs_norm_warmup=40, freeze_obs_norm=True, env_kwargs={"ends": 0.5}, seed=2,
    num_atoms=11, v_min=-3, v_max=30, prioritized=True, layer_norm=True, overlap=True,
    policy_checkpoints=True, assessment_episodes=1, assessment_starts=0, priority_exponent=0,
    env_wrappers="TimeLimit(3)",
)  # fmt: skip
PREREQUISITES = dict(
    assessment_starts=dict(policy_checkpoints=True),
    assessment_episodes=dict(policy_checkpoints=True, assessment_starts=0),
    alpha=dict(autotune=False),
    clip_vloss=dict(clip_coef=0.0001),
    obs_norm_warmup=dict(normalize_obs=True),
    freeze_obs_norm=dict(normalize_obs=True, obs_norm_warmup=40),
)
TESTED_ELSEWHERE = """async_envs cuda cudagraphs torch_deterministic exp_name runs_dir track wandb_project_name
    wandb_entity capture_video eval_frequency eval_episodes save_model checkpoint_frequency resume
    num_workers log_info init_from"""


@for_both_backends
def test_evaluation_video_checkpoints_and_workers_do_not_change_training(script):
    flags = dict(eval_frequency=25, eval_episodes=3, capture_video=True, checkpoint_frequency=7, async_envs=True)
    assert not find_differences(train(script, num_envs=2).directory, train(script, num_envs=2, **flags).directory)


@for_both_backends
def test_names_and_files(script):
    result = train(script, exp_name="../a b/$c|d", runs_dir="my runs", save_model=False)
    assert result.directory.parent == Path("my runs") and not list(result.directory.glob("*.safetensors"))
    config = json.loads((result.directory / "config.json").read_text())
    assert config["args"]["exp_name"] == "../a b/$c|d" and config["versions"]["gymnasium"] == gym.__version__
    assert json.loads((result.directory / "summary.json").read_text()) == result.summary
    text = EventAccumulator(str(result.directory)).Reload().Tensors("hyperparameters")[0].tensor_proto.string_val[0]
    assert json.loads(text.strip(b"`")) == config["args"]


def test_logged_tags(script):
    critic, critics = "qf1_values qf1_loss actor_loss", "qf1_values qf1_loss actor_loss qf2_values qf2_loss qf_loss"
    ppo = "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac explained_variance"
    by_algorithm = dict(ddpg=critic, td3=critics, sac=critics + " alpha alpha_loss", ppo=ppo)
    losses = (by_algorithm | dict(d4pg=critic + " overflow kl", td7=critics + " encoder_loss"))[get_algorithm(script)]
    expected = {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/episodic_return"}
    expected |= {f"losses/{name}" for name in losses.split()} | ({"charts/learning_rate"} if losses == ppo else set())
    assert set(read_scalars(train(script).directory)) == expected


@for_both_backends
def test_envs_that_finish_together_are_all_logged_with_raw_returns(script):
    toy_envs.Numbered.numbers = iter([1, 2, 3, 4])
    logged = read_scalars(train(script, env_id="toy_envs:Numbered-v0", num_envs=4, normalize_reward=True).directory)
    assert logged["charts/episodic_return"][:5] == [(9, 1), (10, 2), (11, 3), (12, 4), (21, 1)]
    assert len(logged["charts/episodic_return"]) == 40 and logged["eval/episodic_return"] == [(120, 1)]


@for_both_backends
def test_periodic_tasks_run_when_steps_skip_over_their_period(script):
    with mock.patch("cleanrl.runtime.run.write_arrays", wraps=write_arrays) as write:
        result = train(script, num_envs=3, total_timesteps=500, eval_frequency=200, checkpoint_frequency=200)
    assert [call.args[2]["global_step"] for call in write.call_args_list] == [0, 201, 402, 501]
    assert [step for step, _ in read_scalars(result.directory)["eval/episodic_return"]] == [201, 402, 501]
    assert [step // 100 for step, _ in read_scalars(result.directory)["charts/SPS"]][:4] == [1, 2, 3, 4]


@for_runtime
@pytest.mark.needs("dm_control")
def test_id_with_a_colon_and_a_slash_twice_in_one_second(script):
    flags = dict(env_id="shimmy:dm_control/cartpole-balance-v0", env_kwargs={"task_kwargs": {"time_limit": 0.5}})
    with mock.patch("time.time", return_value=1e9):
        uninterrupted, stopped = train(script, **flags), train(script, stop_at=70, **flags)
    assert (
        uninterrupted.directory != stopped.directory
        and uninterrupted.directory.parent == stopped.directory.parent == Path("runs")
    )
    assert not find_differences(uninterrupted.directory, resume(script, stopped.directory).directory)
    assert read_scalars(stopped.directory)["charts/episodic_length"] == [(50, 50), (100, 50)]


@for_scripts("td3")
@pytest.mark.needs("dm_control")
def test_dm_control_does_not_warn_at_every_step(script):
    flags = dict(env_id="shimmy:dm_control/cartpole-balance-v0", async_envs=True, num_envs=2, eval_episodes=1)
    trained = run_python(script.__file__, *make_short_argv(script, **flags))
    for result in trained, run_python("-m", "cleanrl", "eval", *Path("runs").iterdir(), "--episodes", 1):
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("DeprecationWarning") < 5


BAD_FLAGS = [
    (dict(gamma=99), "--gamma must be between 0 and 1"),
    (dict(gamma="nan"), "--gamma"),
    (dict(total_timesteps=1.5), "--total-timesteps must be an integer"),
    (dict(total_timesteps=10), "raise --total-timesteps"),
    (dict(num_envs=0), "--num-envs"),
    (dict(seed=-1), "--seed"),
    (dict(hidden_sizes=(0,)), "--hidden-sizes"),
    (dict(env_id="Pendulun-v1"), "Did you mean: `Pendulum`"),
    (dict(env_id="Pusher-v4"), "use Pusher-v5"),
    (dict(env_id="no_such_module:Env-v0"), "no_such_module"),
    (dict(env_kwargs={"colour": 1}), "colour"),
    (dict(env_kwargs="[1]"), "--env-kwargs must be a JSON object"),
    (dict(freeze_obs_norm=True), "needs --obs-norm-warmup"),
    (dict(obs_norm_warmup=9, normalize_obs=False), "needs --normalize-obs"),
    (dict(runs_dir="/dev/null/runs"), "cannot use /dev/null/runs"),
    (dict(runs_dir=__file__), "cannot use"),
]


@for_scripts("td3", "ppo_jax")
def test_error_is_one_line_on_the_command_line(script):
    assert (
        get_error_line(run_python(script.__file__, "--gamma", "99"))
        == "error: --gamma must be between 0 and 1, not 99.0\n"
    )


@for_scripts("sac", "sac_jax")
def test_fixed_temperature_needs_autotune_off(script):
    with pytest.raises(script.RunError, match="--alpha needs --no-autotune"):
        train(script, alpha=0.1)
    assert read_scalars(train(script, alpha=0.1, autotune=False).directory)["losses/alpha"] == [
        (100, pytest.approx(0.1))
    ]


@for_both_backends
@pytest.mark.parametrize(("fault", "error_type"), [("init", TypeError), ("raise", ZeroDivisionError)])
def test_exception_in_the_env_keeps_its_traceback(script, fault, error_type):
    with pytest.raises(error_type, match="my own bug"):
        train(script, env_id="toy_envs:Faulty-v0", env_kwargs={"fault": fault})


def list_learning_flags():
    for script_name in ALL:
        marks = [] if script_name in ("td3", "sac", "ppo") else [pytest.mark.slow]
        for name in vars(load_script(script_name).Args()):
            if name not in TESTED_ELSEWHERE.split():
                yield pytest.param(script_name, name, marks=marks)


@pytest.fixture(scope="module")
def train_baseline(tmp_path_factory):
    runs_dir = tmp_path_factory.mktemp("baselines")
    return functools.cache(lambda script, **flags: train(script, runs_dir=runs_dir, **flags).directory)


@pytest.mark.parametrize(("script", "name"), list(list_learning_flags()), indirect=["script"])
def test_every_learning_flag_changes_the_actor(script, name, train_baseline, monkeypatch):
    monkeypatch.setattr("cleanrl.runtime.evaluation.EVALUATION_STEP_LIMIT", 50)
    value = not getattr(script.Args(), name) if name.startswith(("normalize", "anneal")) else LEARNING_FLAGS[name]
    prerequisites = PREREQUISITES.get(name, {})
    changed = train(script, **prerequisites, **{name: value}).directory
    keys = find_differences(train_baseline(script, **prerequisites), changed)
    assert any(re.match(r"agent/(actor/|state/actor/params|state/learner/params/actor)", key) for key in keys)


@for_both_backends
@pytest.mark.parametrize(("flags", "message"), BAD_FLAGS, ids=str)
def test_invalid_flags_are_refused_before_anything_is_written(script, flags, message, tmp_path):
    with pytest.raises(script.RunError, match=message):
        train(script, **flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_enabled", [False, True])
def test_deterministic_algorithms_are_selected_and_restored(is_enabled):
    with use_deterministic_algorithms(is_enabled):
        assert torch.are_deterministic_algorithms_enabled() == is_enabled
    assert not torch.are_deterministic_algorithms_enabled()


@for_runtime
def test_copied_script_runs_with_one_framework_and_an_env_in_the_working_directory(script):
    shutil.copy(toy_envs.__file__, "my_module.py")
    os.mkdir("empty")
    program = f"""
import runpy, sys
runpy.run_path({shutil.copy(script.__file__, "empty/mine.py")!r}, run_name="__main__")
assert not {{"jax", "flax", "torch._dynamo"}} & set(sys.modules)"""
    result = run_python("-I", "-c", program, *make_short_argv(script, env_id="my_module:Target-v0"))
    assert (result.returncode, result.stderr) == (0, "")
    assert get_only_run().name.startswith("my_module-Target-v0__mine__1__")


@for_both_backends
def test_args_accept_numpy_values_paths_and_tuples(script, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    flags = vars(script.parse_args(make_short_argv(script)))
    flags |= dict(seed=np.int64(3), total_timesteps=1e2, gamma=np.float32(0.5), hidden_sizes=[np.int64(8)])
    flags |= dict(runs_dir=Path("~/runs"), env_kwargs={"low": (0, 0), "high": np.ones(2), "center": np.float32(1)})
    directory = Path(script.train(script.Args(**flags))["run_dir"])
    assert directory.parent == tmp_path / "home/runs"
    assert script.train(script.Args(**flags | dict(resume=directory, total_timesteps=1.5e2)))["global_step"] == 150


@for_runtime
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--track", "--no-cuda"], dict(track=True, cuda=False)),
        (["--track=True", "--cuda=false", "--save_model", "False"], dict(track=True, cuda=False, save_model=False)),
        (["--hidden_sizes=[64,", "32]", "--seed=2"], dict(hidden_sizes=(64, 32), seed=2)),
        (["--env_kwargs={'g': 5, 'x': None}"], dict(env_kwargs={"g": 5, "x": None})),
        (["--exp-name", "True", "--wandb_entity=None"], dict(exp_name="True")),
    ],
)
def test_flag_spellings(script, words, expected):
    assert script.parse_args(words) == script.Args(**expected)


@for_scripts("td3", "ddpg_jax")
def test_help_describes_inherited_and_own_flags(script, capsys):
    with pytest.raises(SystemExit):
        script.parse_args(["--help"])
    text = capsys.readouterr().out
    assert all(words in text for words in ("discount factor", "transitions per update", "Polyak averaging"))
