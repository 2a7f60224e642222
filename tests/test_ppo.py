"""What is particular to PPO."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from agents import make_agent, run_update, set_weights, to_tensor
from helpers import PPO, for_scripts, read_checkpoint, read_scalars, train
from stable_baselines3.common.buffers import RolloutBuffer

pytestmark = for_scripts(*PPO)


def count_adam_steps(result):
    return next(x for key, x in read_checkpoint(result.directory).items() if key.endswith(("0/step", "learner/step")))


@pytest.mark.parametrize(("terminated", "expected"), [(False, [2.42, 1.6]), (True, [0.8, -2])])
def test_gae_by_hand(script, terminated, expected):
    # The third step begins another episode, and its huge reward must not leak back.
    rollout = SimpleNamespace(terminated=np.c_[[False, terminated, False]], episode_step=np.c_[[0, 1, 0]])
    reward, value, next_value = np.c_[[1, 1, 1e3]], np.c_[[2, 3, 0]], np.c_[[3, 4, 0]]
    advantage = script.estimate_advantages(script.Args(gamma=0.9, gae_lambda=0.5), rollout, reward, value, next_value)
    np.testing.assert_allclose(advantage[:2, 0], expected, rtol=1e-6)


def test_gae_agrees_with_stable_baselines3(script):
    rng, box = np.random.default_rng(0), gym.spaces.Box(-1, 1, (1,))
    reward, value, last_value = rng.normal(size=(3, 41, 3)).astype(np.float32)
    terminated, truncated = rng.random((2, 40, 3)) < 0.1
    done = terminated | truncated
    starts = np.concatenate([np.ones((1, 3), bool), done[:-1]])
    theirs = RolloutBuffer(40, box, box, "cpu", gae_lambda=0.95, gamma=0.99, n_envs=3)
    theirs.rewards = reward[:40] + 0.99 * last_value[:40] * (truncated & ~terminated)  # as their collector does
    theirs.values, theirs.episode_starts = value[:40], starts.astype(float)
    theirs.compute_returns_and_advantage(torch.tensor(value[40]), done[-1])
    rollout = SimpleNamespace(terminated=terminated, episode_step=~starts)
    ours = script.estimate_advantages(
        script.Args(), rollout, reward[:40], value[:40], np.where(done, last_value[:40], value[1:])
    )
    np.testing.assert_allclose(ours, theirs.advantages, atol=1e-5)


@pytest.mark.parametrize(("reuse", "async_envs"), [(True, False), (True, True)])
def test_rollout_keeps_the_final_observation(script, reuse, async_envs):
    flags = dict(env_kwargs={"reuse": reuse}, async_envs=async_envs, normalize_obs=False)
    rollout = train(script, env_id="toy_envs:Counter-v0", num_steps=6, total_timesteps=6, **flags).rollout
    assert np.c_[rollout.obs.ravel(), rollout.next_obs.ravel()].tolist() == [[0, 1], [1, 2], [2, 3]] * 2
    assert not rollout.terminated.any()


def test_losses_by_hand(script):
    agent = make_agent(script, norm_adv=False)
    log_ratio, advantage = (to_tensor(script, np.float32(x)) for x in (np.log([1.5, 0.5, 1.5, 0.5]), [1, 1, -1, -1]))
    assert float(agent.compute_policy_loss(log_ratio, advantage)) == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4)
    change = to_tensor(script, np.float32([0.5, -0.5, -0.1, -3]))
    assert float(agent.compute_value_loss(change + 1, 0 * change + 1, advantage)) == pytest.approx(
        (0.8**2 + 1.5**2 + 0.9**2 + 2**2) / 8
    )


def test_ratio_starts_at_one_with_wide_unclipped_samples(script):
    agent, rng = make_agent(script, num_steps=64), np.random.default_rng(0)
    set_weights(agent, {"actor.log_std": np.full(3, np.log(5), np.float32)})
    np.testing.assert_allclose(agent.get_action_std(), 5, rtol=1e-6)
    rollout = script.Rollout(agent.args, 4, 3)
    rollout.obs[:], rollout.action[:] = rng.normal(size=(64, 1, 4)), rng.normal(0, 5, (64, 1, 3))
    batch = script.Batch(*script.make_batch(agent.args, agent, rollout, rng.normal(size=(64, 1))))
    normal = torch.distributions.Normal(torch.tensor(agent.select_action(rollout.obs[:, 0])), 5)
    np.testing.assert_allclose(batch.log_prob, normal.log_prob(torch.tensor(rollout.action[:, 0])).sum(-1), atol=1e-5)
    losses = run_update(
        script, agent, SimpleNamespace(fields=[np.array(x[None]) for x in batch], noise=None, others=[])
    )
    assert (losses["approx_kl"], losses["clipfrac"]) == pytest.approx((0, 0), abs=1e-7)
    assert losses["entropy"] == pytest.approx(normal.entropy()[0].sum().item())
    assert abs(train(script).rollout.action).max() > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [(dict(num_minibatches=16), "--num-minibatches"), (dict(total_timesteps=15), "--total-timesteps")]
    + [
        (dict(num_steps="1e11", total_timesteps="1e11"), r"8,000.0 GB.*--num-steps"),
        (dict(target_kl=0), "--target-kl"),
    ],
)
def test_settings_that_cannot_train_are_refused(script, flags, message):
    with pytest.raises(script.RunError, match=message):
        train(script, **flags)


def test_learning_rate_anneals_by_rollout(script):
    points = read_scalars(train(script, num_steps=50, num_envs=2, total_timesteps=400).directory)[
        "charts/learning_rate"
    ]
    np.testing.assert_allclose(points, [(100, 3e-4), (200, 2.25e-4), (300, 1.5e-4), (400, 0.75e-4)], rtol=1e-6)


def test_target_kl_ends_the_epochs_and_uneven_minibatches_work(script):
    flags = dict(total_timesteps=34, num_steps=17, update_epochs=5)
    assert count_adam_steps(train(script, **flags)) == 2 * 5 * 2
    assert count_adam_steps(train(script, target_kl=1e-12, learning_rate=0.01, **flags)) == 2 * 1 * 2
