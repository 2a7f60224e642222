"""Hindsight experience replay."""

import inspect

import numpy as np
import pytest
import task_envs
import torch
from helpers import find_differences, format_argv, load_script, resume, run_eval, run_tool, run_training, train

from cleanrl import sac_continuous_action as sac
from cleanrl import sac_her_continuous_action as her


def sample_relabeled_batch(result):
    buffer = result.replay_buffer
    buffer.flush()
    result.hindsight.args.batch_size = 4000
    relabeling = result.hindsight.sample(buffer.obs_origin, np.random.default_rng(0))
    relabeling = her.Relabeling(*(torch.tensor(np.float32(x[0]) if x.dtype != int else x[0]) for x in relabeling))
    batch = her.relabel_batch(buffer.gather(relabeling.indices), relabeling, result.hindsight.goal_columns)
    return her.Batch(*(field.numpy() for field in batch)), relabeling.is_relabeled.numpy() > 0


@pytest.mark.parametrize("seed", range(6))
def test_goals_come_from_the_future_of_the_same_episode(seed):
    """For random sizes, with a buffer that wraps within episodes, and across a resume."""
    rng = np.random.default_rng(seed)
    n_step = 1 + seed % 3
    flags = dict(num_envs=rng.integers(1, 4), buffer_size=rng.integers(10, 90), n_step=n_step, seed=seed)
    flags |= dict(env_id="task_envs:GoalClock", normalize_obs=False, gamma=0.5, updates_per_step=0.05)
    batch, is_relabeled = sample_relabeled_batch(resume(her, train(her, stop_at=70, **flags).directory))
    assert is_relabeled.mean() == pytest.approx(0.8, abs=0.03)
    assert (batch.obs[~is_relabeled, 2:] == [-1, 0]).all() and (batch.obs[:, 2:] == batch.next_obs[:, 2:]).all()
    episode, step, goal_episode, goal_step = batch.obs[is_relabeled].T
    next_step = batch.next_obs[is_relabeled, 1]
    assert (goal_episode == episode).all() and (goal_step >= next_step).all()
    assert (goal_step == next_step).any() and (goal_step > next_step).any()
    offsets = np.arange(n_step)[:, None]
    rewards = 0.5**offsets * (step + 1 + offsets - goal_step) * (step + offsets < next_step)
    np.testing.assert_array_equal(batch.reward[is_relabeled], rewards.sum(0))
    np.testing.assert_array_equal(batch.discount[is_relabeled], 0.5 ** (next_step - step))


@pytest.mark.parametrize("is_vectorized", [True, False])
def test_reaching_a_relabeled_goal_terminates(is_vectorized):
    kwargs = {"terminates": True, "is_vectorized": is_vectorized}
    result = train(her, env_id="task_envs:GoalPoint-v0", env_kwargs=kwargs, updates_per_step=0.05)
    batch, _ = sample_relabeled_batch(result)
    next_obs = batch.next_obs + result.replay_buffer.obs_origin
    is_reached = np.linalg.norm(next_obs[:, 6:12] - next_obs[:, 12:], axis=1) < 0.15
    assert 0.05 < is_reached.mean() < 0.5
    np.testing.assert_array_equal(batch.reward, is_reached - 1)
    np.testing.assert_allclose(batch.discount, 0.95 * ~is_reached)


def test_resume_and_workers_are_exact_and_the_tools_take_the_run(capsys):
    flags = dict(env_id="task_envs:GoalPoint-v0", num_envs=2, n_step=2, normalize_reward=True, buffer_size=77)
    result = resume(her, train(her, stop_at=60, async_envs=True, **flags).directory, async_envs=False)
    assert not find_differences(result.directory, train(her, **flags).directory)
    assert run_eval(capsys, result.directory)["success_rate"] == 0
    run_tool("export", result.directory)
    run_tool("bundle", "sac_her_continuous_action", "--output", "bundled.py")


def test_a_fixed_goal_does_not_hide_relabeled_ones_from_the_networks():
    assert np.isfinite(train(her, env_id="task_envs:GoalClock").normalizer.get_obs_stats()[1]).all()


@pytest.mark.parametrize(
    "name", ["compute_td_target", "compute_critic_loss", "compute_actor_loss", "compute_alpha_loss"]
)
def test_losses_are_those_of_sac(name):
    assert inspect.getsource(getattr(her.SAC, name)) == inspect.getsource(getattr(sac.SAC, name))


def test_env_without_the_interface_is_one_error(monkeypatch, tmp_path):
    with pytest.raises(her.RunError, match="achieved_goal and desired_goal.*use plain SAC"):
        train(her)
    with monkeypatch.context() as patch, pytest.raises(her.RunError, match=r"reads info\['cost'\]"):
        patch.setattr(task_envs.GoalClock, "compute_reward", lambda self, achieved, goal, info: dict(info)["cost"])
        train(her, env_id="task_envs:GoalClock")
    monkeypatch.delattr(task_envs.GoalClock, "compute_reward")
    with pytest.raises(her.RunError, match="the env has no compute_reward"):
        train(her, env_id="task_envs:GoalClock")
    assert not list(tmp_path.iterdir())


def test_reward_wrapper_that_compute_reward_misses_is_one_error():
    with pytest.raises(her.RunError, match=r"step returned the rewards \[-2.\], but compute_reward gives \[-1.\]"):
        train(her, env_id="task_envs:GoalPoint-v0", env_wrappers="task_envs:scale_reward(2)")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("name", ["sac_her", "sac"])
def test_solves_a_sparse_task_that_plain_sac_does_not(name, seed):
    defaults = her.Args()
    flags = {key: getattr(defaults, key) for key in ("gamma", "tau", "policy_lr", "normalize_obs", "learning_starts")}
    flags |= dict(env_id="task_envs:GoalPoint-v0", total_timesteps=15_000, hidden_sizes=(64, 64), eval_episodes=100)
    rate = run_training(load_script(name), format_argv(seed=seed, **flags)).summary["success_rate"]
    print(f"{name}, seed {seed}: {rate:.0%}")
    assert rate > 0.9 if name == "sac_her" else rate < 0.2
