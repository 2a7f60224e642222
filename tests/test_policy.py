"""`cleanrl.load_policy`."""

import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    TORCH,
    for_both_backends,
    for_most_scripts,
    for_runtime,
    get_algorithm,
    select_live_action,
    slow_except,
    train,
)
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from cleanrl import UsageError, load_policy


@for_most_scripts
def test_stable_baselines3_evaluates_it_to_the_runs_own_score(script):
    result = train(script, env_id="Pendulum-v1", eval_episodes=1, seed=5, normalize_obs=True)
    envs = DummyVecEnv([lambda: Monitor(gym.make("Pendulum-v1"))])
    envs.seed(5)
    score, _ = evaluate_policy(load_policy(result.directory), envs, n_eval_episodes=1)
    assert score == pytest.approx(result.summary["eval_return"], rel=1e-4)


@for_both_backends
def test_nested_observations_one_at_a_time_or_in_a_batch(script):
    result = train(script, env_id="toy_envs:Nested-v0", normalize_obs=True)
    policy, space = load_policy(result.directory / "policy.safetensors"), gym.make("Nested-v0").observation_space
    space.seed(0)
    observations = [space.sample() for _ in range(5)]
    expected = select_live_action(result, [gym.spaces.flatten(space, x) for x in observations])
    batch = gym.vector.utils.concatenate(space, observations, gym.vector.utils.create_empty_array(space, 5))
    np.testing.assert_allclose(policy.predict(batch)[0], expected, atol=1e-5)
    np.testing.assert_allclose(policy.predict(dict(reversed(observations[0].items())))[0], expected[0], atol=1e-5)
    with pytest.raises(UsageError, match=r"observation\['pair'\]\[0\] is outside"):
        policy.predict(observations[0] | {"pair": (5, [0, 1])})
    with pytest.raises(UsageError, match=r"observation\['z'\]"):
        policy.predict(np.zeros(14))


@for_both_backends
def test_rounding_is_not_mistaken_for_an_edited_actor(script):
    flags = dict(normalize_obs=False, hidden_sizes=(256, 256), env_kwargs=dict(center=1e4, spread=1e3, size=40))
    assert (train(script, num_envs=8, total_timesteps=130, **flags).directory / "policy.safetensors").exists()


@slow_except(*TORCH, "sac_jax", "ppo_jax")
def test_sampling_follows_the_live_actor(script):
    result, obs = train(script, normalize_obs=False), np.ones((50, 2), np.float32)
    noise = np.random.default_rng(3).standard_normal((50, 3)).astype(np.float32)
    action = (
        result.agent.select_action(obs, noise) if get_algorithm(script) == "sac" else result.agent.select_action(obs)
    )
    action = action + result.agent.get_action_std() * noise if get_algorithm(script) == "ppo" else action
    sampled, _ = load_policy(result.directory, seed=3).predict(obs, deterministic=False)
    np.testing.assert_allclose(
        sampled, result.envs.description.clip_action(result.agent.scale_action(action)), atol=1e-5
    )


@for_runtime
@pytest.mark.parametrize(
    ("obs", "message"), [([1, 2, 3, 4], r"shape \(2,\)"), ([1, np.nan], "not finite"), ({"a": 1}, "an array")]
)
def test_invalid_observations_are_refused(script, obs, message):
    with pytest.raises(UsageError, match=message):
        load_policy(train(script).directory).predict(obs)


@for_runtime
@pytest.mark.parametrize(("name", "message"), [("missing", "there is no"), ("checkpoint.safetensors", "not a policy")])
def test_other_files_are_refused(script, name, message):
    with pytest.raises(UsageError, match=message):
        load_policy(train(script).directory / name)


@for_runtime
@pytest.mark.parametrize("corrupt", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + bytes([x[-1] ^ 1])])
def test_corrupt_files_are_refused(script, corrupt):
    path = train(script).directory / "policy.safetensors"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UsageError, match="corrupt"):
        load_policy(path)


@for_runtime
def test_newer_format_is_refused(script):
    path = train(script).directory / "policy.safetensors"
    save_file(
        load_file(path), path, safe_open(path, "numpy").metadata() | {"config": json.dumps({"format_version": 99})}
    )
    with pytest.raises(UsageError, match="format 99.*upgrade"):
        load_policy(path)


@for_both_backends
def test_deep_network_is_written_as_a_policy(script):
    result, obs = train(script, hidden_sizes=(4,) * 11), np.ones((1, 2))
    np.testing.assert_allclose(
        load_policy(result.directory).predict(obs)[0], select_live_action(result, obs), atol=1e-5
    )
