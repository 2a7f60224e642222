"""`--preset fast`, and the flags that it rests on."""

import dataclasses

import numpy as np
import pytest
from agents import make_agent, make_update_inputs, run_update, to_tensor
from helpers import (
    OFF_POLICY,
    PPO,
    TD7,
    find_differences,
    for_scripts,
    format_argv,
    get_algorithm,
    is_jax,
    load_script,
    resume,
    run_training,
    slow_except,
    train,
)

WITH_PRESET = ["td3", "td3_jax", "sac", "sac_jax", "ppo", "ppo_jax", *TD7]


@pytest.mark.parametrize("name", ["td3", "sac", "ppo", "td7"])
def test_frameworks_have_the_same_preset(name):
    assert load_script(name).FAST == load_script(f"{name}_jax").FAST


@for_scripts(*WITH_PRESET)
def test_explicit_flags_override_the_preset_even_at_their_default(script):
    name, defaults = f"{script.SCRIPT['name']}_fast", script.Args()
    assert script.parse_args([]) == defaults
    assert script.parse_args(["--preset", "fast"]) == script.Args(**script.FAST, exp_name=name)
    for flag, value in script.FAST.items():
        assert value != (default := getattr(defaults, flag)), flag
        expected = script.Args(**script.FAST | {flag: default}, exp_name=name)
        assert script.parse_args(format_argv(**{flag: default}, preset="fast")) == expected


@slow_except("td3", "sac", "ppo", among=WITH_PRESET)
def test_preset_run_resumes_exactly_with_or_without_the_flag(script):
    flags = dict(preset="fast") | (dict(num_steps=8) if get_algorithm(script) == "ppo" else dict(learning_starts=100))
    start = dict(env_id="Pendulum-v1", total_timesteps=800, exp_name="mine", eval_episodes=1, cuda=False)
    uninterrupted, stopped = (run_training(script, format_argv(**flags, **start), stop_at) for stop_at in (None, 300))
    resume(script, stopped.directory, stop_at=550, **flags)
    assert dataclasses.replace(resume(script, stopped.directory).run.args, resume=None) == uninterrupted.run.args
    assert not find_differences(uninterrupted.directory, stopped.directory)


@for_scripts("td3")
def test_preset_cannot_be_added_on_resuming(script):
    with pytest.raises(script.RunError, match="contradicts the saved run"):
        resume(script, train(script).directory, preset="fast")


@slow_except("td3", "td3_jax", "d4pg_jax", among=[name for name in OFF_POLICY if name not in TD7])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_layer_norm_keeps_a_critic_from_extrapolating(script, layer_norm):
    # Far out, the biases no longer count: a plain ReLU network is then linear along a ray, and this one is constant.
    agent = make_agent(script, layer_norm=layer_norm)
    obs, action = np.float32([[1, -2, 3, 4]]) * np.float32([[1e6], [2e6]]), np.zeros((2, 3), np.float32)
    if is_jax(script):
        params = agent.state.critics.params[0] if hasattr(agent.state, "critics") else agent.state.critic.params
        near, far = agent.apply_critic(params, obs, action)
    else:
        critic = agent.critics.networks[0] if hasattr(agent, "critics") else agent.critic
        near, far = critic(to_tensor(script, obs), to_tensor(script, action)).numpy(force=True)
    np.testing.assert_allclose(far, near if layer_norm else 2 * near, rtol=1e-3)


@for_scripts(*PPO)
def test_ppo_starts_at_the_given_standard_deviation(script):
    agent = make_agent(script, initial_std=0.25)
    np.testing.assert_allclose(agent.get_action_std(), [0.25] * 3, rtol=1e-6)
    entropy = run_update(script, agent, make_update_inputs(script, count=1))["entropy"]
    assert entropy == pytest.approx(3 * (1.41894 + np.log(0.25)), abs=1e-4)


def get_lr_fractions(script, agent):
    if is_jax(script):
        return [float(field.lr_fraction) for field in agent.state if hasattr(field, "lr_fraction")]
    return [optimizer.param_groups[0]["lr"] / optimizer.defaults["lr"] for optimizer in agent.get_optimizers()]


@slow_except("td3", "sac", "td3_jax", among=OFF_POLICY)
def test_off_policy_annealing_is_linear_in_rounds(script):
    # 20 critic updates: ten rounds of two, at 1, 0.9, ... 0.1 of the initial learning rates.
    history = {}

    def record_fractions(run):
        agent = run.components["agent"]
        history[agent.update_count] = get_lr_fractions(script, agent)

    train(script, step_hook=record_fractions, anneal_lr=True, total_timesteps=60, updates_per_step=0.5)
    expected = np.linspace(1, 0.1, 10)[:, None].repeat(3 if get_algorithm(script) in ("sac", "td7") else 2, 1)
    np.testing.assert_allclose([history[count] for count in range(2, 22, 2)], expected, rtol=1e-6)


@for_scripts("td3", "td3_jax")
def test_learning_rate_is_not_negative_when_the_last_step_overshoots(script):
    agent = train(script, anneal_lr=True, num_envs=16, total_timesteps=33).agent
    assert agent.update_count == 28 and get_lr_fractions(script, agent) == [0, 0]
