"""Each script finds known answers."""

import numpy as np
import pytest
import toy_envs
from helpers import (
    format_argv,
    get_algorithm,
    read_scalars,
    run_training,
    slow_except,
    train,
)

from cleanrl import load_policy


def get_short_run_flags(script):
    if get_algorithm(script) == "ppo":
        return dict(
            total_timesteps=12_000,
            num_steps=200,
            num_minibatches=4,
            update_epochs=6,
            learning_rate=1e-2,
            hidden_sizes=(32, 32),
        )
    rates = dict(policy_lr=2e-3, q_lr=5e-3) if get_algorithm(script) == "sac" else dict(learning_rate=2e-3)
    rates |= {} if get_algorithm(script) == "td7" else dict(tau=0.05)
    return dict(total_timesteps=2500, learning_starts=500, buffer_size=2500, hidden_sizes=(32, 32), **rates)


@slow_except("ddpg", "sac", "td3_jax", "ppo_jax")
def test_finds_an_off_center_optimum_in_a_box_of_unequal_ranges(script):
    result = train(script, gamma=0.1, env_kwargs={"spread": 0.1}, **get_short_run_flags(script))
    action, _ = load_policy(result.directory).predict([0, 0])
    np.testing.assert_allclose((action - [0, 2.5, 12]) / [1, 2.5, 2], toy_envs.OPTIMUM, atol=0.15)


@slow_except("td3", "sac_jax", "ppo", "d4pg_jax")
def test_learns_the_true_value_through_a_time_limit(script):
    # A reward of 1 for ever is worth 5. Treating the limit as the end would give about 2.1.
    flags = dict(env_id="toy_envs:Counter-v0", env_kwargs={"increment": 0}, gamma=0.8, normalize_reward=False)
    flags |= dict(autotune=False, alpha=1e-4) if get_algorithm(script) == "sac" else {}
    result = train(script, **flags, **get_short_run_flags(script))
    if get_algorithm(script) == "ppo":
        agent = result.agent
        value = agent.evaluate_rollout(result.rollout)[1].mean()
    else:
        value = read_scalars(result.directory)["losses/qf1_values"][-1][1]
    assert value == pytest.approx(5, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_solves_pendulum(script, seed):
    ppo = dict(total_timesteps=100_000, gamma=0.9, learning_rate=0.001)
    flags = ppo if get_algorithm(script) == "ppo" else dict(total_timesteps=15_000, learning_starts=1000)
    if get_algorithm(script) == "td7":  # its default networks take six times TD3's arithmetic
        flags |= dict(hidden_sizes=(64, 64), target_network_frequency=100)
    flags |= dict(eval_episodes=100)  # the return depends much on where the pendulum starts
    score = run_training(script, format_argv(env_id="Pendulum-v1", seed=seed, **flags)).summary["eval_return"]
    print(f"{script.SCRIPT['name']}, seed {seed}: {score:.0f}")
    assert score > -300
