"""DDPG's Ornstein-Uhlenbeck and parameter noise."""

import numpy as np
import pytest
from agents import make_agent, set_output
from helpers import find_differences, for_scripts, resume, train

pytestmark = for_scripts("ddpg", "ddpg_jax")


def test_ou_noise_is_correlated_in_time_only_and_restarts_per_env(script):
    agent = make_agent(script, exploration="ou", num_envs=2)
    set_output(agent, [0, 0, 0])
    noise, obs, rng = script.ActionNoise(agent.args, 3), np.zeros((2, 4), np.float32), np.random.default_rng(0)
    # The first env never ends an episode, and the second ends one at every step.
    actions = np.array([noise.select_action(agent, obs, np.array([step, 0]), rng) for step in range(8000)]).reshape(
        -1, 6
    )
    np.testing.assert_allclose(actions.std(0), [0.1] * 3 + [0.1 * np.sqrt(1 - 0.85**2)] * 3, rtol=0.08)
    correlations = np.corrcoef(actions[:-1].T, actions[1:].T)[:6, 6:]
    np.testing.assert_allclose(correlations, np.diag([0.85] * 3 + [0] * 3), atol=0.09)


def test_parameter_noise_is_per_env_and_lasts_an_episode(script):
    agent = make_agent(script, exploration="parameter", num_envs=2)
    noise, obs, rng = script.ParameterNoise(agent.args), np.ones((2, 4), np.float32), np.random.default_rng(0)
    clean = agent.select_action(obs)
    first, second, third = (noise.select_action(agent, obs, np.array(steps), rng) for steps in ([4, 7], [5, 8], [6, 0]))
    assert (first != clean).all() and (first[0] != first[1]).all()
    assert (second == first).all()
    assert (third[0] == first[0]).all() and (third[1] != first[1]).all()
    assert (agent.select_action(obs) == clean).all()


@pytest.mark.parametrize("distance", [0.02, 0.2])
def test_parameter_noise_adapts_to_the_target_action_distance(script, distance):
    agent, rng = make_agent(script, exploration="parameter", exploration_noise=distance), np.random.default_rng(0)
    noise, obs, distances = script.ParameterNoise(agent.args), rng.standard_normal((64, 4), np.float32), []
    for _ in range(700):
        noise.adapt_scale(agent, obs, rng)
        distances.append(np.sqrt(np.mean((agent.select_perturbed_action(-1, obs) - agent.select_action(obs)) ** 2)))
    assert np.median(distances[-300:]) == pytest.approx(distance, rel=0.15)


@pytest.mark.parametrize("exploration", ["ou", "parameter"])
def test_noise_is_checkpointed(script, exploration):
    flags = dict(exploration=exploration, num_envs=3, total_timesteps=240)
    uninterrupted, stopped = train(script, **flags), train(script, stop_at=130, **flags)
    assert not find_differences(uninterrupted.directory, resume(script, stopped.directory).directory)
    assert exploration == "ou" or uninterrupted.exploration.scale == pytest.approx(0.01 * 1.01**4)
