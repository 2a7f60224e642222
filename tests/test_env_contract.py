"""One env contract for training, worker processes, evaluation and the tools."""

import os
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import irregular_envs
import numpy as np
import pytest
from helpers import (
    find_differences,
    for_both_backends,
    for_runtime,
    get_error_line,
    get_only_run,
    is_jax,
    load_script,
    make_short_argv,
    read_checkpoint,
    read_scalars,
    resume,
    run_eval,
    run_python,
    run_tool,
    train,
)

from cleanrl import load_policy
from cleanrl.runtime.env_factory import EnvFactory


@for_both_backends
@pytest.mark.parametrize("async_envs", [False, True])
def test_registered_factory_keeps_its_wrappers_everywhere(script, async_envs, capsys):
    result = train(script, env_id="irregular_envs:WrappedFactory-v0", async_envs=async_envs)
    returns = [value for _, value in read_scalars(result.directory)["charts/episodic_return"]]
    assert result.envs.obs_size == 2 and min(returns) > 60 and result.summary["eval_return"] > 60
    assert run_eval(capsys, result.directory, "--episodes", 2)["mean"] == pytest.approx(result.summary["eval_return"])


@for_runtime
def test_wrapper_in_the_constructor_applies_to_training_and_evaluation(script, monkeypatch):
    def make_wrapped_env(factory, make_env=EnvFactory.make_gymnasium_env):
        return gym.wrappers.TransformReward(make_env(factory), lambda reward: 7)

    monkeypatch.setattr(EnvFactory, "make_gymnasium_env", make_wrapped_env)
    logged = read_scalars(train(script, env_id="toy_envs:Tracking-v0").directory)
    assert {value for tag in ("charts/episodic_return", "eval/episodic_return") for _, value in logged[tag]} == {70}


@for_both_backends
@pytest.mark.parametrize(
    "variant", ["integer_space", "list", "scalar", "column", "array", "tuple", "overwrites_action", "ragged_info"]
)
def test_loosely_typed_results_equal_the_regular_ones_on_every_path(script, variant, capsys):
    regular = train(script, env_id="toy_envs:Tracking-v0", num_envs=2)
    flags = dict(env_id="irregular_envs:LooseTypes-v0", env_kwargs={"variant": variant}, num_envs=2)
    for async_envs in (False,) if is_jax(script) else (False, True):  # workers are the same for either framework
        result = train(script, async_envs=async_envs, **flags)
        assert not find_differences(regular.directory, result.directory)
        assert result.summary["eval_return"] == regular.summary["eval_return"]
    assert run_eval(capsys, result.directory, "--episodes", 2)["mean"] == pytest.approx(result.summary["eval_return"])


CONTRACT_ERRORS = {
    "short": r"step \d+: expected observation to have shape \(2,\), got \(1,\)",
    "long": r"step \d+: expected observation to have shape \(2,\), got \(5,\)",
    "vector_reward": r"step \d+: expected the reward to be one number, got \[1, 2\]",
    "no_reward": "expected the reward to be one number, got None",
    "four_values": "step returned 4 values: use Gymnasium's API",
    "reset_without_seed": "takes no seed: use Gymnasium's API",
    "reset_without_info": r"did not return \(obs, info\): use Gymnasium's API",
}


@pytest.mark.parametrize("variant", CONTRACT_ERRORS)
@pytest.mark.parametrize(("script", "async_envs"), [("td3", True), ("ppo_jax", False)], indirect=["script"])
def test_contract_violation_is_one_error_in_training_and_eval(script, async_envs, variant):
    env_id, kwargs = "irregular_envs:BrokenContract-v0", f'{{"variant": "{variant}"}}'
    with pytest.raises(script.RunError, match=CONTRACT_ERRORS[variant]):
        train(script, env_id=env_id, env_kwargs=kwargs, async_envs=async_envs)
    directory = train(script, env_id=env_id, env_kwargs={"variant": ""}).directory
    with pytest.raises(SystemExit, match=f"^error: .*{CONTRACT_ERRORS[variant]}"):
        run_tool("eval", directory, "--env-kwargs", kwargs)


@for_both_backends
def test_env_in_a_worker_can_start_a_process(script):
    assert train(script, env_id="irregular_envs:StartsProcess-v0", async_envs=True).summary["global_step"] == 120


@for_runtime
def test_workers_find_an_env_that_the_main_module_registers(script):
    program = f"""
import gymnasium as gym, toy_envs
from {script.__name__} import parse_args, train
class Inner(toy_envs.Tracking): pass
gym.register("Inner-v0", "__main__:Inner", max_episode_steps=5)
gym.register("Outer-v0", lambda: gym.wrappers.TransformReward(gym.make("Inner-v0"), lambda reward: 3))
print(train(parse_args())["eval_return"])"""
    result = run_python("-c", program, *make_short_argv(script, env_id="Outer-v0", async_envs=True))
    assert result.stdout.endswith("15.0\n"), result.stderr


@for_runtime
def test_dead_worker_is_one_error_and_the_run_is_saved(script):
    flags = dict(env_id="toy_envs:Faulty-v0", env_kwargs={"fault": "crash"}, async_envs=True, num_envs=2)
    line = get_error_line(run_python(script.__file__, *make_short_argv(script, **flags)))
    assert "step 100: an env's worker process exited with status -9" in line
    assert read_checkpoint(get_only_run())["envs/global_step"] == 98


@for_both_backends
def test_default_run_opens_one_instance_and_periodic_evaluation_is_refused(script):
    train(script, env_id="irregular_envs:ExclusiveResource-v0")
    assert Path("instances.log").read_text() == "opened\n"
    with pytest.raises(script.RunError, match="--eval-frequency needs a second instance"):
        train(script, env_id="irregular_envs:ExclusiveResource-v0", eval_frequency=50, runs_dir="refused")
    assert not Path("refused").exists()


@for_both_backends
def test_periodic_evaluation_does_not_disturb_a_process_wide_simulator(script):
    result = train(script, env_id="irregular_envs:SharedSimulator-v0", eval_frequency=7)
    assert not find_differences(result.directory, train(script, env_id="toy_envs:Tracking-v0").directory)


@for_both_backends
@pytest.mark.parametrize("num_envs", [1, 3])
def test_env_that_draws_from_global_generators_is_reproducible_on_every_path(script, num_envs, capsys):
    flags = dict(env_id="irregular_envs:GlobalRandomness-v0", num_envs=num_envs)
    expected = train(script, **flags)
    resumed = resume(script, train(script, stop_at=64, **flags).directory)
    assert "not exact" not in capsys.readouterr().out
    for result in resumed, train(script, async_envs=True, **flags), train(script, eval_frequency=25, **flags):
        assert not find_differences(expected.directory, result.directory)
        assert result.summary["eval_return"] == expected.summary["eval_return"]
    assert run_eval(capsys, expected.directory, "--episodes", 2)["mean"] == pytest.approx(
        resumed.summary["eval_return"]
    )


@for_both_backends
def test_evaluation_completes_an_episode_of_35040_steps(script):
    result = train(script, env_id="irregular_envs:LongEpisodes-v0", env_kwargs={"length": 35_040}, eval_episodes=1)
    assert result.summary["eval_return"] == 35_040 and "eval_truncated" not in result.summary


@for_runtime
def test_endless_episode_ends_the_evaluation_at_the_limit_and_says_so(script, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cleanrl.runtime.evaluation.EVALUATION_STEP_LIMIT", 300)
        result = train(script, env_id="irregular_envs:LongEpisodes-v0")
    assert (result.summary["eval_return"], result.summary["eval_truncated"]) == (300, True)
    assert "mean of 1 episode, truncated at the limit of 300 steps" in capsys.readouterr().out
    report = run_eval(capsys, result.directory)
    assert (report["lengths"], report["truncated"]) == ([200_000], True)


@for_runtime
def test_checkpoint_size_follows_the_episode_lengths(script):
    flags = dict(num_envs=1000, total_timesteps=13_000, learning_starts=12_000, updates_per_step=0.002)
    result = train(script, env_id="irregular_envs:LongEpisodes-v0", env_kwargs={"length": 10}, **flags)
    assert read_checkpoint(result.directory)["envs/action_history"].nbytes == 1000 * 3 * 4
    assert (result.directory / "checkpoint.safetensors").stat().st_size < 200_000


@for_runtime
def test_episode_beyond_the_history_limit_restarts_on_resume(script, monkeypatch, capsys):
    monkeypatch.setattr("cleanrl.runtime.vector_envs.MAX_HISTORY_STEPS", 50)
    stopped = train(script, env_id="irregular_envs:LongEpisodes-v0", env_kwargs={"length": 100}, stop_at=80)
    assert read_checkpoint(stopped.directory)["envs/action_history"].nbytes == 50 * 4
    assert resume(script, stopped.directory).summary["eval_return"] == 100
    assert "not exact" in capsys.readouterr().out


@for_both_backends
@pytest.mark.parametrize("reproducible_steps", [0, 5])
def test_resume_sends_no_action_after_the_first_difference(script, reproducible_steps, capsys):
    flags = dict(env_id="irregular_envs:Hardware-v0", env_kwargs={"reproducible_steps": reproducible_steps})
    directory = train(script, stop_at=89, **flags).directory
    irregular_envs.Hardware.commands.clear()
    resume(script, directory, stop_at=0)  # takes one step
    assert len(irregular_envs.Hardware.commands) == reproducible_steps + 1
    assert "not exact" in capsys.readouterr().out


@for_both_backends
def test_resume_compares_rewards(script, capsys):
    resume(script, train(script, env_id="irregular_envs:Curriculum-v0", stop_at=64).directory)
    assert "not exact" in capsys.readouterr().out


@pytest.mark.needs("dm_control", "OSMesa")
def test_dm_control_id_of_cleanrl_trains_and_records_in_real_time():
    kwargs = {"task_kwargs": {"time_limit": 0.5}, "render_kwargs": {"width": 32, "height": 32}}
    directory = train(load_script("td3"), env_id="dm_control/cartpole-balance-v0", env_kwargs=kwargs).directory
    assert load_policy(directory).config["args"]["env_id"] == "dm_control/cartpole-balance-v0"
    result = run_python("-m", "cleanrl", "video", directory, env=os.environ | {"MUJOCO_GL": "osmesa"})
    assert result.returncode == 0, result.stderr
    with imageio.get_reader(directory / "video.mp4") as video:
        assert video.get_meta_data()["duration"] == pytest.approx(0.5, abs=0.03)


@pytest.mark.needs("dm_control")
@for_both_backends
def test_unlimited_dm_control_actuators_are_refused(script):
    with pytest.raises(script.RunError, match=r"dimensions \[0\] .* are unbounded.*real limits"):
        train(script, env_id="dm_control/lqr-lqr_2_1-v0")


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("seed", range(12))
def test_generated_spaces_agree_on_every_path(seed, capsys):
    """In this process, in workers, in `cleanrl eval`, in `load_policy` and in ONNX."""
    from onnx.reference import ReferenceEvaluator

    script = load_script(["td3", "ppo", "sac", "ppo_jax"][seed % 4])
    flags = dict(env_id="irregular_envs:GeneratedSpaces-v0", env_kwargs={"seed": seed}, normalize_obs=True)
    result = train(script, eval_episodes=1, **flags)
    assert not find_differences(result.directory, train(script, async_envs=True, **flags).directory)
    expected_return = pytest.approx(result.summary["eval_return"], rel=1e-4)
    assert run_eval(capsys, result.directory, "--episodes", 1)["mean"] == expected_return

    run_tool("export", result.directory)
    session, policy = ReferenceEvaluator("policy.onnx"), load_policy(result.directory)
    env = irregular_envs.GeneratedSpaces(seed)
    obs, _ = env.reset(seed=1)
    episodic_return = 0
    for _ in range(10):
        action, _ = policy.predict(obs)
        [[onnx_action]] = session.run(None, {"obs": policy.flatten(obs)[None]})
        assert (abs(onnx_action - action).ravel() <= 2e-4 * policy.action_scale).all()
        obs, reward, *_ = env.step(action)
        episodic_return += reward
    assert episodic_return == expected_return and np.isfinite(episodic_return)
