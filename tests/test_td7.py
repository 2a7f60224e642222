"""What TD7 adds to TD3, by hand, and the agreement of its two scripts."""

from collections import defaultdict

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from agents import get_weights, make_agent, make_update_inputs, run_update, set_weights
from helpers import (
    TD7,
    find_differences,
    for_scripts,
    is_jax,
    load_script,
    resume,
    select_live_action,
    slow_except,
    train,
)
from jax.random import key as make_key

from cleanrl import load_policy
from cleanrl.runtime.vector_envs import Transition

for_both_scripts = slow_except("td7", among=TD7)


def apply_layers(weights, network, x, indices, activation=None):
    for index in indices:
        x = x @ weights[f"{network}.layer{index}.weight"].T + weights[f"{network}.layer{index}.bias"]
        x = x if index == indices[-1] else activation(x)
    return x


def elu(x):
    return np.where(x > 0, x, np.exp(x) - 1)


def normalize(x):
    return x / abs(x).mean(1, keepdims=True)


def encode(weights, encoder, obs, action=None):
    z_s = normalize(apply_layers(weights, f"{encoder}.state", obs, [0, 1, 2], elu))
    if action is None:
        return z_s
    return apply_layers(weights, f"{encoder}.state_action", np.c_[z_s, action], [0, 1, 2], elu)


def compute_action(weights, actor, encoder, obs):
    x = np.c_[normalize(apply_layers(weights, actor, obs, [0])), encode(weights, encoder, obs)]
    return np.tanh(apply_layers(weights, actor, x, [1, 2, 3], lambda x: x.clip(0)))


def compute_q_values(weights, critics, encoder, obs, action):
    embeddings = np.c_[encode(weights, encoder, obs, action), encode(weights, encoder, obs)]
    q_values = []
    for critic in f"{critics}.0", f"{critics}.1":
        features = normalize(apply_layers(weights, critic, np.c_[obs, action], [0]))
        q_values.append(apply_layers(weights, critic, np.c_[features, embeddings], [1, 2, 3], elu)[:, 0])
    return np.array(q_values)


def get_state(agent):
    return {key.removeprefix("state/"): np.array(array) for key, array in agent.state_dict().items()}


def make_distinct_agent(script, **flags):
    """No network equals its copies, and the clipping range is [-0.05, 0.05]."""
    agent = make_agent(script, **flags)
    rng = np.random.default_rng(0)
    weights = sorted(get_weights(agent).items())
    set_weights(agent, {name: np.float32(rng.normal(0, 0.2, weight.shape)) for name, weight in weights})
    clip_range = {"state/" * is_jax(script) + "clip_range": np.float32([-0.05, 0.05])}
    agent.load_state_dict(agent.state_dict() | clip_range)
    return agent


@for_both_scripts
def test_losses_clipping_and_priorities_by_hand(script):
    agent = make_distinct_agent(script, learning_rate=0.0)
    weights = get_weights(agent)
    inputs = make_update_inputs(script, count=1)
    inputs.fields[3] *= 3
    metrics = run_update(script, agent, inputs)

    obs, action, next_obs, reward, discount = (field[0] for field in inputs.fields)
    encoder_errors = encode(weights, "encoder", obs, action) - encode(weights, "encoder", next_obs)
    next_action = compute_action(weights, "target_actor", "target_encoder", next_obs)
    next_action = (next_action + (0.2 * inputs.noise[0]).clip(-0.5, 0.5)).clip(-1, 1)
    next_value = compute_q_values(weights, "target_critics", "target_encoder", next_obs, next_action).min(0)
    assert (abs(next_value) > 0.05).any()
    td_target = reward + discount * next_value.clip(-0.05, 0.05)
    errors = abs(compute_q_values(weights, "critics", "fixed_encoder", obs, action) - td_target)
    own_action = compute_action(weights, "actor", "fixed_encoder", obs)
    expected = dict(
        encoder_loss=np.square(encoder_errors).mean(),
        qf_loss=np.where(errors < 1, errors**2 / 2, errors).mean(),
        actor_loss=-compute_q_values(weights, "critics", "fixed_encoder", obs, own_action).mean(),
    )
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)

    state = get_state(agent)
    np.testing.assert_allclose(state["seen_range"], [td_target.min(), td_target.max()], rtol=1e-5)
    priorities = errors.max(0).clip(1) ** 0.4
    assert state["priorities/maximum"] == pytest.approx(priorities.max(), rel=1e-5)
    assert (abs(state["priorities/levels/0"][:64, None] - priorities).min(1) < 1e-5).all()


def test_the_two_scripts_agree_on_an_update():
    results = []
    for script in map(load_script, TD7):
        agent = make_distinct_agent(script)
        results.append((run_update(script, agent, make_update_inputs(script)), get_weights(agent)))
    (torch_metrics, torch_weights), (jax_metrics, jax_weights) = results
    assert jax_metrics == pytest.approx(torch_metrics, abs=1e-5) and jax_weights.keys() == torch_weights.keys()
    for name, weight in torch_weights.items():
        np.testing.assert_allclose(jax_weights[name], weight, atol=1e-5, err_msg=name)


@for_both_scripts
def test_copy_shifts_the_encoders_and_the_clipping_range(script):
    assert get_state(make_agent(script))["clip_range"].tolist() == [0, 0]
    agent = make_distinct_agent(script)
    prefix = "state/" * is_jax(script)
    leaves = np.zeros(1024, np.float32)
    leaves[5] = 2
    changes = {"seen_range": np.float32([-3, 4]), "priorities/levels/0": leaves, "priorities/maximum": np.float32(9)}
    agent.load_state_dict(agent.state_dict() | {prefix + key: array for key, array in changes.items()})
    before = get_weights(agent)
    agent.update_targets()
    sources = dict(
        target_encoder="fixed_encoder", fixed_encoder="encoder", target_actor="actor", target_critics="critics"
    )
    for name, weight in get_weights(agent).items():
        network, _, rest = name.partition(".")
        np.testing.assert_array_equal(weight, before[f"{sources.get(network, network)}.{rest}"], err_msg=name)
    assert get_state(agent)["clip_range"].tolist() == [-3, 4] and get_state(agent)["priorities/maximum"] == 2


@for_scripts(*TD7)
def test_sampling_is_proportional_to_the_priorities(script):
    indices = np.array([0, 31, 32, 32, 1500, 39_999])
    priorities = np.float32([1, 2, 3, 1, 0, 4])
    if is_jax(script):
        tree = script.Priorities.create(40_000)
        tree = tree._replace(levels=list(map(jnp.asarray, tree.levels))).update(indices, priorities)
        samples = np.asarray(tree.sample(make_key(0), 20_000))
    else:
        torch.manual_seed(0)
        tree = script.Priorities(40_000, torch.device("cpu"))
        tree.update(torch.tensor(indices), torch.tensor(priorities))
        samples = tree.sample(20_000).numpy()
    values, counts = np.unique(samples, return_counts=True)
    assert values.tolist() == [0, 31, 32, 39_999] and len(tree.levels) == 4
    np.testing.assert_allclose(counts / 20_000, [0.1, 0.2, 0.3, 0.4], atol=0.01)


def assess_episode(assessment, episodic_return, update_count=0):
    """Add a one-step episode. Returns whether the policy passed, and whether its assessment ended."""
    transition = Transition(None, None, np.array([episodic_return]), None, np.zeros(1, int))
    outcome = assessment.add(transition, np.ones(1, bool)), assessment.has_ended
    if assessment.has_ended:
        assessment.restart(update_count)
    return outcome


@for_scripts("td7")
def test_checkpoint_rule_by_hand(script):
    passed, failed, ongoing = (True, True), (False, True), (False, False)
    assessment = script.Assessment(script.Args(assessment_episodes=3, assessment_starts=100))
    assert [assess_episode(assessment, x) for x in (-5, 10, 9, 10)] == [passed, passed, failed, passed]
    assert assess_episode(assessment, 0, update_count=100) == failed and assessment.best_return == 9
    returns = 20, 8, 20, 9.5, 30, 9.2
    assert [assess_episode(assessment, x, 200) for x in returns] == [ongoing, failed, ongoing, ongoing, passed, failed]
    assert assessment.best_return == 9.5


@for_scripts("td7")
def test_lucky_episode_does_not_keep_a_poor_checkpoint(script):
    assessment = script.Assessment(script.Args())
    for episodic_return in [-1000] * 9 + [0]:
        assess_episode(assessment, episodic_return)
    assert (assessment.best_return, assessment.checkpoint_baseline) == (0, -900)
    # With the lucky one, nine more make ten in a row above -900.
    assert [assess_episode(assessment, -100 - step)[0] for step in range(10)] == [False] * 8 + [True, False]
    assert assessment.best_return == -108


@for_scripts("td7")
def test_only_episodes_that_begin_under_the_policy_count_and_endless_ones_count_in_parts(script):
    assessment = script.Assessment(script.Args(num_envs=2))
    for step in range(5, 2006):  # both envs are within an episode, and the first one's ends at once
        transition = Transition(None, None, np.array([1, 2]), None, np.array([5 if step == 5 else step - 6, step]))
        assert assessment.add(transition, np.array([step == 5, False])) == (step == 2005)
    assert assessment.best_return == 2000


@for_both_scripts
def test_run_with_checkpoints_resumes_within_a_training_phase_and_saves_the_checkpoint(script, monkeypatch):
    monkeypatch.setattr(script, "MAX_ROUNDS_PER_ITERATION", 2)
    flags = dict(env_id="toy_envs:Tracking-v0", policy_checkpoints=True, learning_rate=0.01, n_step=2, buffer_size=50)
    stopped = train(script, stop_at=59, **flags)
    assert stopped.assessment.has_ended and stopped.agent.update_count == 34
    result = train(script, **flags)
    assert not find_differences(result.directory, resume(script, stopped.directory).directory)
    assert result.agent.update_count == 100
    obs = np.linspace(-1, 1, 9)[:, None]
    np.testing.assert_allclose(
        load_policy(result.directory).predict(obs)[0], select_live_action(result, obs), atol=1e-5
    )
    assert abs(result.agent.select_latest_action(np.float32(obs)) - select_live_action(result, obs)).max() > 1e-2


@for_scripts("td7")
def test_checkpoint_keeps_the_statistics_that_it_passed_with(script):
    def record_action(run):
        action = run.policy_writer.select_env_action(np.ones((1, 1))).item()
        actions[run.components["assessment"].best_return].add(action)

    actions = defaultdict(set)
    train(script, env_id="toy_envs:Tracking-v0", policy_checkpoints=True, normalize_obs=True, step_hook=record_action)
    assert len(actions.pop(-np.inf)) > 1 and {len(values) for values in actions.values()} == {1}


@for_scripts("td7")
def test_run_too_short_for_an_assessment_still_trains(script):
    flags = dict(env_id="irregular_envs:LongEpisodes-v0", env_kwargs={"length": 500}, policy_checkpoints=True)
    agent = train(script, **flags).agent
    assert agent.update_count == 100 and not agent.has_checkpoint


@for_scripts("td7")
def test_encoder_predicts_one_step_under_n_step_returns(script):
    result = train(script, env_id="toy_envs:Counter-v0", n_step=3)
    batch, one_step_obs = script.split_one_step_obs(result.agent.args, result.replay_buffer.gather(torch.arange(3)))
    assert (one_step_obs.ravel().tolist(), batch.next_obs.ravel().tolist()) == ([1, 2, 3], [3, 3, 3])
    assert batch.action.shape == (3, 1)
