"""Checks that need a GPU. They are skipped without one."""

import jax
import numpy as np
import pytest
import torch
from agents import get_actor_output_bias, get_weights, make_agent, make_update_inputs, run_update, set_weights
from helpers import OFF_POLICY, TORCH, for_scripts, get_algorithm, is_jax, resume, select_live_action, train

from cleanrl import load_policy


@pytest.fixture(autouse=True)
def skip_without_gpu(script):
    if not (jax.default_backend() == "gpu" if is_jax(script) else torch.cuda.is_available()):
        pytest.skip("no GPU")


def flatten_weights(result):
    return np.concatenate([weight.ravel() for weight in get_weights(result.agent).values()])


@for_scripts(*TORCH, "td7")
def test_cuda_graphs_give_the_same_run(script):
    flags = dict(
        cuda=True,
        anneal_lr=True,
        total_timesteps=300,
        **dict(learning_rate=0.01) if get_algorithm(script) == "ppo" else {},
    )
    np.testing.assert_allclose(
        flatten_weights(train(script, cudagraphs=True, **flags)), flatten_weights(train(script, **flags)), atol=1e-4
    )


@for_scripts(*OFF_POLICY)
def test_overlap_acts_on_the_previous_round(script):
    def record_biases(run):
        if run.envs.global_step >= 20 and run.envs.global_step % run.args.policy_frequency == 0:
            acting.append(run.components["agent"].get_actor_arrays().layers[-1][1].tolist())
            trained.append(get_actor_output_bias(run.components["agent"]))

    acting = []
    trained = []
    train(script, cuda=True, overlap=True, step_hook=record_biases, **{} if is_jax(script) else dict(cudagraphs=True))
    assert acting[1:] == trained[:-1] != trained[1:]


@for_scripts("sac_her")
def test_relabeling_runs_in_a_cuda_graph(script):
    flags = dict(cuda=True, env_id="task_envs:GoalPoint-v0")
    graphed = flatten_weights(train(script, cudagraphs=True, **flags))
    np.testing.assert_allclose(graphed, flatten_weights(train(script, **flags)), atol=1e-4)


def test_update_agrees_with_the_cpu(script):
    on_cpu, on_gpu = make_agent(script), make_agent(script, cuda=True)
    set_weights(on_gpu, get_weights(on_cpu))
    expected = run_update(script, on_cpu, make_update_inputs(script))
    assert run_update(script, on_gpu, make_update_inputs(script)) == pytest.approx(expected, abs=1e-5)
    for name, weight in get_weights(on_cpu).items():
        np.testing.assert_allclose(get_weights(on_gpu)[name], weight, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("starts_on_gpu", [True, False])
def test_checkpoint_moves_between_cpu_and_gpu(script, starts_on_gpu):
    # The devices' generators differ, so the loaded weights are compared, and not the rest of the run.
    finished = train(script, cuda=starts_on_gpu)
    expected = flatten_weights(finished)
    resume(script, finished.directory, cuda=not starts_on_gpu)
    extended = resume(script, finished.directory, cuda=not starts_on_gpu, total_timesteps=130)
    assert 0 < abs(flatten_weights(extended) - expected).max() < 0.02
    obs = np.zeros((1, 2))
    np.testing.assert_allclose(
        load_policy(extended.directory).predict(obs)[0], select_live_action(extended, obs), atol=1e-5
    )
