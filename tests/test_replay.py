"""What the off-policy scripts store, and how often they learn from it."""

import re

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    OFF_POLICY,
    for_scripts,
    get_algorithm,
    read_checkpoint,
    read_scalars,
    slow_except,
    train,
)
from stable_baselines3.common.buffers import NStepReplayBuffer

from cleanrl.runtime import memory
from cleanrl.runtime.vector_envs import Transition

for_both_buffers = for_scripts("td3", "td3_jax")


def collect_counter_transitions(script, **flags):
    """[obs, next_obs, reward, discount] of each transition after a run on the counting env."""
    flags = dict(total_timesteps=6, learning_starts=2, gamma=0.9, n_step=1) | flags
    replay_buffer = train(script, env_id="toy_envs:Counter-v0", **flags).replay_buffer
    return replay_buffer.read_storage()[: len(replay_buffer), [0, 2, 3, 4]]


@pytest.mark.parametrize(("reuse", "async_envs"), [(False, False), (True, False), (True, True)])
@for_both_buffers
def test_time_limit_keeps_the_final_observation(script, reuse, async_envs):
    transitions = collect_counter_transitions(script, env_kwargs={"reuse": reuse}, async_envs=async_envs)
    np.testing.assert_allclose(transitions, [[0, 1, 1, 0.9], [1, 2, 1, 0.9], [2, 3, 1, 0.9]] * 2)


@for_both_buffers
def test_termination_stops_the_bootstrap_even_on_the_time_limit(script):
    np.testing.assert_allclose(
        collect_counter_transitions(script, env_kwargs={"terminate_at": 3})[:, 3], [0.9, 0.9, 0] * 2
    )


@for_both_buffers
def test_n_step_sums_stop_at_episode_ends_and_survive_the_wrap(script):
    episode = [[0, 3, 2.71, 0.729], [1, 3, 1.9, 0.81], [2, 3, 1, 0.9]]
    np.testing.assert_allclose(collect_counter_transitions(script, n_step=5), episode * 2, rtol=1e-6)
    # Steps 5 to 9 in a ring of five: step 9 has begun an episode, and has only its own reward so far.
    wrapped = collect_counter_transitions(script, n_step=5, buffer_size=5, total_timesteps=10)
    np.testing.assert_allclose(wrapped, [episode[2], *episode, [0, 1, 1, 0.9]], rtol=1e-6)


@pytest.mark.parametrize(("num_envs", "ratio", "updates"), [(1, 1, 800), (4, 1, 800), (3, 0.25, 200), (4, 4, 3200)])
@slow_except("td3", among=OFF_POLICY)
def test_updates_follow_transitions_for_any_number_of_envs(script, num_envs, ratio, updates):
    result = train(script, total_timesteps=1000, learning_starts=200, num_envs=num_envs, updates_per_step=ratio)
    counts = [x for key, x in read_checkpoint(result.directory).items() if re.search(r"critic\w*/(state/0/)?step", key)]
    assert counts == [updates]


@slow_except("td3", among=OFF_POLICY)
def test_odd_schedules_and_a_batch_larger_than_the_fill(script):
    result = train(script, learning_starts=99, policy_frequency=3, batch_size=256, total_timesteps=129)
    assert result.agent.update_count == 30
    assert np.isfinite(read_scalars(result.directory)["losses/actor_loss"]).all()


@for_both_buffers
def test_buffer_beyond_memory_is_refused_with_its_size(script, tmp_path):
    with pytest.raises(script.RunError, match=r"needs 3,600.0 GB.*--buffer-size"):
        train(script, buffer_size="1e11")
    with pytest.raises(script.RunError, match=r"needs 1,204.2 GB.*--buffer-size"):
        train(script, buffer_size="1e6", env_kwargs={"size": 224 * 224 * 3})
    assert not list(tmp_path.iterdir())


def make_replay_buffer(script, args, size):
    with script.use_device(args) as device:
        return script.ReplayBuffer(args, size, size, device)


@for_both_buffers
@pytest.mark.parametrize(
    ("n_step", "num_envs", "updates_per_step"), [(1, 1, 1), (3, 2, 1), (4, 3, 0.1), (2, 1, 0.001), (2, 200, 1)]
)
def test_transitions_agree_with_stable_baselines3(script, n_step, num_envs, updates_per_step):
    rng, box = np.random.default_rng(n_step), gym.spaces.Box(-9, 9, (2,))
    flags = dict(n_step=n_step, num_envs=num_envs, updates_per_step=updates_per_step)
    args = script.Args(buffer_size=20 * num_envs, gamma=0.9, cuda=False, **flags)
    ours = make_replay_buffer(script, args, 2)
    theirs = NStepReplayBuffer(args.buffer_size, box, box, "cpu", n_envs=num_envs, n_steps=n_step, gamma=0.9)
    episode_step = np.zeros(num_envs, int)
    for _ in range(50):
        (obs, action, next_obs), reward = rng.normal(size=(3, num_envs, 2)), rng.normal(size=num_envs)
        terminated, truncated = rng.random((2, num_envs)) < 0.15
        ours.add(Transition(obs, next_obs, reward, terminated, episode_step), action)
        if rng.random() < 0.3:  # as an update round does
            ours.write(*ours.take_staged()[:2])
        infos = [{"TimeLimit.truncated": flag} for flag in truncated & ~terminated]
        theirs.add(obs, next_obs, action, reward, terminated | truncated, infos)
        episode_step = np.where(terminated | truncated, 0, episode_step + 1)
    ours.flush()
    sample = theirs.sample(300)
    indices = abs(sample.observations.numpy()[:, None] - ours.read_storage()[:, :2]).sum(-1).argmin(1)
    discounts = sample.discounts * (1 - sample.dones)
    expected = np.hstack([sample.observations, sample.actions, sample.next_observations, sample.rewards, discounts])
    np.testing.assert_allclose(ours.read(indices), expected, atol=1e-5)


@for_both_buffers
def test_transitions_are_stored_raw_and_normalized_when_sampled(script):
    args = script.Args(buffer_size=4, normalize_obs=True, normalize_reward=True, cuda=False)
    replay_buffer, normalizer = make_replay_buffer(script, args, 1), script.Normalizer(args, 1)
    offset = 1e9  # float32 cannot resolve the observations there
    obs, next_obs = offset + np.array([[[10.0]], [[100.0]]])
    replay_buffer.add(Transition(obs, next_obs, np.array([10.0]), np.array([False]), np.array([0])), np.array([[0.5]]))
    replay_buffer.flush()
    normalizer.update_obs(offset + np.array([[2], [6]]))  # standard deviation 2
    normalizer.update_returns(np.array([[2], [6]]), np.zeros((2, 1)))
    stats = normalizer.get_obs_stats(replay_buffer.obs_origin), normalizer.get_reward_stats()
    batch = script.normalize_batch(script.Batch(*replay_buffer.read(np.array([0])).T), *map(np.float32, stats))
    assert [field.item() for field in batch] == pytest.approx([3, 0.5, 10, 5, 0.99])


@for_scripts("td3", "td3_jax", "ppo")
@pytest.mark.parametrize(
    ("listing", "limit_path", "usage"),
    [("0::/job/step", "job/memory.max", "anon"), ("4:memory:/job", "memory/job/memory.limit_in_bytes", "total_rss")],
)
def test_memory_check_uses_the_cgroup_limit(script, listing, limit_path, usage, tmp_path, monkeypatch):
    (tmp_path / limit_path).parent.mkdir(parents=True)
    (tmp_path / limit_path).write_text("500000000\n")
    (tmp_path / limit_path).with_name("memory.stat").write_text(f"file 7\n{usage} 200000000\n")
    (tmp_path / "cgroup").write_text(f"7:cpu:/\n{listing}\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_LIST", tmp_path / "cgroup")
    flags = dict(num_steps="5e6", total_timesteps="5e6") if get_algorithm(script) == "ppo" else dict(buffer_size="1e7")
    with pytest.raises(script.RunError, match="needs 0.4 GB but 0.3 GB is available"):
        train(script, **flags)
