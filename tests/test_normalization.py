"""Observation and reward statistics."""

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from agents import get_weights
from helpers import (
    ROOT,
    for_both_backends,
    for_runtime,
    run_eval,
    run_python,
    select_live_action,
    slow_except,
    train,
)
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from cleanrl import load_policy


def get_moments(moments):
    return [moments.mean, moments.variance]


def make_normalizer(script, size=1, **flags):
    return script.Normalizer(script.Args(normalize_obs=True, normalize_reward=True, **dict(num_envs=1) | flags), size)


@for_runtime  # the block is identical in every script
def test_agrees_with_vecnormalize(script):
    theirs = VecNormalize(DummyVecEnv([lambda: gym.make("Target-v0", center=3, spread=2)] * 3), gamma=0.9)
    theirs.seed(0), theirs.action_space.seed(0), theirs.reset()
    ours, episode_step = make_normalizer(script, 2, num_envs=3, gamma=0.9), np.zeros(3)
    ours.update_obs(theirs.get_original_obs())
    for step in range(200):
        obs, reward, done, _ = theirs.step(np.array([theirs.action_space.sample() for _ in range(3)]))
        raw_obs, raw_reward = theirs.get_original_obs(), theirs.get_original_reward()
        ours.update_obs(raw_obs), ours.update_returns(raw_reward[None], episode_step[None])
        episode_step = np.where(done, 0, episode_step + 1)
        if step > 30:  # by when their prior of 1e-4 samples has faded
            np.testing.assert_allclose(script.standardize(raw_obs, ours.get_obs_stats()), obs, atol=1e-5)
            np.testing.assert_allclose(script.standardize(raw_reward, ours.get_reward_stats()), reward, atol=1e-5)


@for_both_backends
def test_all_envs_share_one_set_of_statistics(script):
    toy_envs.Numbered.numbers = iter([0, 10])  # the evaluation worker's env emits 99, which must leave no trace
    result = train(script, env_id="toy_envs:Numbered-v0", num_envs=2, normalize_obs=True, eval_frequency=30)
    np.testing.assert_allclose(result.normalizer.get_obs_stats(), [[5], [5]])


@for_runtime  # the block is identical in every script
def test_is_accurate_far_from_zero_and_finite_on_a_constant(script):
    normalizer, stream = make_normalizer(script, 2), np.random.default_rng(0).normal([1e6, 7], [1, 0], (3000, 2))
    for batch in np.split(stream, [1, 2, 5, 500]):
        normalizer.update_obs(batch)
    np.testing.assert_allclose(get_moments(normalizer.obs_moments), [stream.mean(0), stream.var(0)], rtol=1e-8)
    np.testing.assert_allclose(script.standardize(stream, normalizer.get_obs_stats()).std(0), [1, 0], atol=0.01)


@pytest.mark.parametrize("count", [2**24, 2**31])
@for_runtime  # the block is identical in every script
def test_count_does_not_saturate(script, count):
    normalizer = make_normalizer(script)
    normalizer.obs_moments.count = count
    normalizer.update_obs(np.array([[count + 1]]))
    assert (normalizer.obs_moments.count, normalizer.obs_moments.mean[0]) == (count + 1, 1)


@slow_except("td3", "ppo", "ppo_jax")
def test_discounted_return_clears_at_a_time_limit(script):
    flags = dict(env_id="toy_envs:Counter-v0", gamma=0.9, normalize_reward=True, total_timesteps=64)
    normalizer, returns = train(script, **flags).normalizer, np.resize([1, 1.9, 2.71], 64)
    np.testing.assert_allclose(get_moments(normalizer.return_moments), [returns.mean(), returns.var()])
    assert normalizer.discounted_returns == [1]


@pytest.mark.parametrize(("freeze", "count"), [(True, 40), (False, 120)])
@slow_except("td3", "ppo", "ppo_jax")
def test_warm_up_is_random_and_can_freeze_the_statistics(script, freeze, count):
    toy_envs.actions.clear()
    result = train(script, normalize_obs=True, obs_norm_warmup=40, freeze_obs_norm=freeze, env_kwargs={"center": 9})
    assert result.normalizer.obs_moments.count == count
    np.testing.assert_allclose(result.normalizer.obs_moments.mean, 9, atol=0.5)
    warm_up = np.array(toy_envs.actions[20:40])[:, 0]
    assert warm_up.std() > 0.4 and (abs(warm_up) < 1).all()


@for_both_backends
def test_new_process_acts_the_same_on_raw_observations_with_numpy_alone(script):
    result = train(script, normalize_obs=True, env_kwargs=dict(center=1000, spread=50))
    np.save("obs", obs := np.random.default_rng(0).normal(1000, 50, (7, 2)).astype(np.float32))
    program = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import cleanrl, numpy as np
np.save("action", cleanrl.load_policy(sys.argv[1]).predict(np.load("obs.npy"))[0])
assert not {{"torch", "jax", "gymnasium"}} & set(sys.modules)"""
    assert run_python("-c", program, result.directory).stderr == ""
    np.testing.assert_allclose(np.load("action.npy"), select_live_action(result, obs), atol=1e-5)


UNIT_CHANGES = [dict(obs_scale=1e-6), dict(obs_offset=1e8), dict(reward_scale=1e-9), dict(obs_scale=1e9)]


@slow_except("td3", "ppo_jax")
@pytest.mark.parametrize("units", UNIT_CHANGES, ids=str)
def test_return_does_not_depend_on_the_units(script, units, capsys):
    flags = dict(env_id="toy_envs:Tracking-v0", normalize_obs=True, normalize_reward=True)
    reference, result = train(script, **flags), train(script, env_kwargs=units, **flags)
    expected = pytest.approx(reference.summary["eval_return"] * units.get("reward_scale", 1), rel=1e-4, abs=0)
    assert result.summary["eval_return"] == expected
    assert run_eval(capsys, result.directory, "--episodes", 2)["mean"] == expected
    for name, weight in get_weights(reference.agent).items():
        np.testing.assert_allclose(get_weights(result.agent)[name], weight, atol=1e-4, err_msg=name)


@for_both_backends
def test_feature_that_never_varied_has_no_effect(script):
    result = train(script, env_id="toy_envs:Tracking-v0", env_kwargs={"constant": 9.81}, normalize_obs=True)
    obs = np.array([[0.3, 9.81], [0.3, 9.811], [0.3, -50], [0.9, 9.81]])
    for actions in load_policy(result.directory).predict(obs)[0], select_live_action(result, obs):
        assert actions[0] == actions[1] == actions[2] != actions[3]
