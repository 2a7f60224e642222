"""Any action box: scaling, noise and entropy."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from agents import make_agent, make_update_inputs, set_output, to_tensor
from helpers import (
    TORCH,
    for_both_backends,
    for_most_scripts,
    for_runtime,
    for_scripts,
    get_algorithm,
    is_jax,
    read_reproducible_scalars,
    read_scalars,
    select_live_action,
    slow_except,
    train,
)

from cleanrl import load_policy

BOXES = [
    dict(low=[-1, 0, 10], high=[1, 5, 14]),
    dict(low=[0.1] * 3, high=[0.3] * 3),
    dict(low=[0.1, 1e9, -7], high=[0.3, 1e9 + 1, -3], dtype="float64"),
]


@pytest.mark.parametrize("box", BOXES, ids=["unequal", "narrow", "far_from_zero"])
@for_most_scripts
def test_extreme_outputs_reach_the_bounds_and_zero_is_the_midpoint(script, box):
    result = train(script, env_kwargs=box)
    space = gym.make("Target-v0", **box).action_space
    for output, expected in [(-20, space.low), (0, (result.envs.low + result.envs.high) / 2), (20, space.high)]:
        set_output(result.agent, [output] * 3)
        result.run.policy_writer.write_latest(120, result.envs.obs)
        live = select_live_action(result, np.zeros((1, 2)))[0]
        for action in live, load_policy(result.directory).predict(np.zeros(2))[0]:
            assert space.contains(action)
            np.testing.assert_allclose(action, expected, rtol=0, atol=1e-6)


@for_scripts("td3", "td3_jax", "ddpg", "ddpg_jax", "d4pg_jax")
def test_exploration_is_centered_on_the_midpoint_and_independent(script):
    toy_envs.actions.clear()
    with mock.patch.object(
        type(make_agent(script)), "select_action", lambda _, obs: np.zeros((len(obs), 3), np.float32)
    ):
        train(script, total_timesteps=8000, learning_starts=0, num_envs=2, updates_per_step=0.001)
    actions = np.array(toy_envs.actions[:8000], float)
    np.testing.assert_allclose(actions.mean(0), [0, 2.5, 12], atol=0.01)
    np.testing.assert_allclose(actions.std(0), [0.1, 0.25, 0.2], rtol=0.03)
    np.testing.assert_allclose(np.corrcoef(actions.reshape(-1, 6).T), np.eye(6), atol=0.05)


@for_scripts("sac", "sac_jax")
def test_log_jacobian_is_exact_where_tanh_saturates(script):
    x = to_tensor(script, np.array([20, -20, 0, 1], np.float32))
    expected = [-38.6137, -38.6137, 0, np.log(1 - np.tanh(1) ** 2)]
    np.testing.assert_allclose(script.compute_tanh_log_det_jacobian(x), expected, atol=1e-4)


@for_both_backends
@pytest.mark.parametrize("bound", ["inf", float(np.finfo(np.float32).max), 1e10])
def test_unbounded_dimension_is_refused_by_index(script, bound, tmp_path):
    with pytest.raises(script.RunError, match=r"dimensions \[1\].*unbounded"):
        train(script, env_id="toy_envs:Unbounded-v0", env_kwargs={"bound": bound})
    assert not list(tmp_path.iterdir())


@for_runtime
def test_discrete_actions_are_refused(script):
    with pytest.raises(script.RunError, match=r"Discrete\(2\)"):
        train(script, env_id="CartPole-v1")


@pytest.mark.filterwarnings("ignore:.*maximum and minimum values are equal")
@for_most_scripts
def test_matrix_of_actions_with_a_constant_dimension(script):
    toy_envs.actions.clear()
    box = dict(low=[[-1, 0, 3], [0, 0, 0]], high=[[1, 5, 3], [1, 1, 1]])
    result = train(script, env_kwargs=box)
    assert {(action.shape, action[0, 2]) for action in toy_envs.actions} == {((2, 3), 3)}
    assert all(np.isfinite(points).all() for points in read_scalars(result.directory).values())
    assert gym.make("Target-v0", **box).action_space.contains(load_policy(result.directory).predict([0, 0])[0])
    assert get_algorithm(script) != "sac" or result.agent.target_entropy == -6


@for_both_backends
@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float64")])
def test_random_boxes_contain_every_action(script, seed, dtype):
    rng = np.random.default_rng(seed)
    low = rng.normal(size=3) * 10.0 ** rng.integers(-4, 6, 3)
    box = dict(low=low.tolist(), high=(low + abs(low) * rng.uniform(0.01, 3, 3)).tolist(), dtype=dtype)
    toy_envs.actions.clear()
    train(script, env_kwargs=box)  # the env checks each action
    assert (np.ptp(toy_envs.actions, axis=0) > 0.7 * np.subtract(box["high"], box["low"])).all()


def test_bounds_belong_to_the_actor_and_are_not_trained(script):
    actor = train(script).agent.actor
    assert (actor.action_scale.tolist(), actor.action_bias.tolist()) == ([1, 2.5, 2], [0, 2.5, 12])
    assert is_jax(script) or list(dict(actor.named_buffers())) == ["action_scale", "action_bias"]


@for_scripts("td3", "td3_jax")
@pytest.mark.parametrize("policy_noise", [0, 0.2])
def test_target_smoothing_is_per_transition_and_per_dimension(script, policy_noise):
    agent, next_actions = make_agent(script, policy_noise=policy_noise), []
    set_output(agent, [0, 0, 0])
    inputs = make_update_inputs(script)
    batch = script.Batch(*(to_tensor(script, field[0]) for field in inputs.fields))
    if is_jax(script):
        agent.apply_critic = lambda _, obs, action: next_actions.append(action) or obs[:, 0]
        agent.compute_td_target(agent.state, batch, inputs.noise[0])
    else:
        agent.target_critics.register_forward_pre_hook(lambda _, arguments: next_actions.append(arguments[1].numpy()))
        with mock.patch("torch.randn_like", return_value=to_tensor(script, inputs.noise[0])):
            agent.compute_td_target(batch)
    offsets = agent.scale_action(np.asarray(next_actions[0])) - [0, 2.5, 12]
    np.testing.assert_allclose(abs(offsets).max(0), [0.5, 1.25, 1] if policy_noise else 0, atol=1e-6)
    assert len(np.unique(offsets, axis=0)) > 55 or not policy_noise


@slow_except(*TORCH, "td3_jax", "sac_jax", "ppo_jax")
def test_action_units_do_not_change_learning(script):
    boxes = [(-1, 1), (-0.01, 0.01), (-100, 100), (-9, -2)]
    runs = [train(script, total_timesteps=220, env_kwargs=dict(low=[a] * 3, high=[b] * 3)) for a, b in boxes]
    reference, *others = (read_reproducible_scalars(result.directory) for result in runs)
    for other in others:
        for tag in reference:
            np.testing.assert_allclose(other[tag], reference[tag], rtol=1e-3, atol=1e-5, err_msg=tag)
