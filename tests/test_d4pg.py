"""What is particular to D4PG. It is in the common suite too."""

from unittest import mock

import numpy as np
import pytest
from agents import get_weights, make_agent, make_update_inputs, run_update
from helpers import find_differences, for_scripts, read_scalars, resume, train

pytestmark = for_scripts("d4pg_jax")
ATOMS = np.float32([-1, 0, 1, 2])


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0, 1, [0.1, 0.2, 0.3, 0.4]),  # values that land exactly on atoms keep their probability
        (0.5, 0.5, [0, 0.1 + 0.1, 0.1 + 0.3 + 0.2, 0.2]),  # 0, 0.5, 1, 1.5
        (0.25, 0, [0, 0.75, 0.25, 0]),  # a termination
        (1.5, 1, [0, 0.05, 0.05 + 0.1, 0.1 + 0.3 + 0.4]),  # 0.5, 1.5, and two past the edge
        (-9, 0.9, [1, 0, 0, 0]),
    ],
)
def test_projection_by_hand(script, reward, discount, expected):
    projected = script.project_distribution(
        (reward + discount * ATOMS)[None], np.float32([[0.1, 0.2, 0.3, 0.4]]), ATOMS
    )
    np.testing.assert_allclose(projected[0], expected, atol=1e-6)


def test_projection_keeps_mass_and_mean(script):
    rng = np.random.default_rng(0)
    values, probabilities = rng.uniform(-1, 2, (50, 4)), rng.dirichlet(np.ones(4), 50)
    projected = np.asarray(script.project_distribution(values, probabilities, ATOMS))
    np.testing.assert_allclose(projected.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(projected @ ATOMS, (values * probabilities).sum(1), atol=1e-6)


def test_atoms_span_the_returns_that_transitions_imply(script):
    support = script.Support(script.Args(num_atoms=3))
    assert np.diff(support.get_atoms(None)).min() > 0
    support.expand(np.array([[2, 0.9], [-6, 0], [1, 0.5]]))  # (reward, discount): 20, a terminal -6, and 2
    np.testing.assert_allclose(support.get_atoms(None), [-6, 7, 20])
    np.testing.assert_allclose(support.get_atoms(np.array([0, 2])), [-3, 3.5, 10])


@pytest.mark.parametrize(("flags", "warns"), [({}, False), (dict(v_min=0, v_max=1), True)])
def test_overflow_warns_once(script, flags, warns, capsys):
    result = train(script, env_id="toy_envs:Counter-v0", total_timesteps=300, **flags)
    assert capsys.readouterr().out.count("widen --v-min and --v-max") == warns
    assert (read_scalars(result.directory)["losses/overflow"][-1][1] > 0.5) == warns


def test_sampling_follows_priorities_with_importance_weights(script):
    priorities, expected = script.Priorities(6), np.array([1, 2, 3, 4])
    priorities.update(np.arange(4), expected ** (1 / 0.6))
    priorities.update(np.array([4]))  # a new transition gets the maximum priority, and the sixth is empty
    index, weights = priorities.sample((1, 50_000), 0.4, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(index[0]) / 50_000, np.array([1, 2, 3, 4, 4]) / 14, atol=0.006)
    np.testing.assert_allclose(weights[index == 3], 4**-0.4, rtol=1e-5)


def test_prioritized_replay_with_worker_processes_resumes_exactly(script):
    flags = dict(prioritized=True, num_envs=2, buffer_size=75, normalize_obs=True, total_timesteps=200)
    stopped = train(script, stop_at=110, async_envs=True, **flags)
    assert not find_differences(train(script, **flags).directory, resume(script, stopped.directory).directory)


@pytest.mark.parametrize("flags", [dict(v_min=2, v_max=1), dict(v_max="inf"), dict(gamma=1), dict(num_atoms=1)])
def test_invalid_atoms_are_refused(script, flags):
    with pytest.raises(script.RunError, match="--v-m|--num-atoms"):
        train(script, **flags)


def test_zero_weights_leave_the_critic_unchanged(script):
    agent, inputs = make_agent(script), make_update_inputs(script)
    before = get_weights(agent)["critic.layer0.weight"]
    inputs.others[1] *= 0
    run_update(script, agent, inputs)
    assert (get_weights(agent)["critic.layer0.weight"] == before).all()


def test_importance_sampling_exponent_anneals_to_one(script):
    with mock.patch.object(script.Priorities, "sample", autospec=True, side_effect=script.Priorities.sample) as sample:
        train(script, prioritized=True)
    np.testing.assert_allclose([call.args[2] for call in sample.call_args_list], np.linspace(0.4, 1, 51)[:-1])
