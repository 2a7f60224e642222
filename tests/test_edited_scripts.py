"""Scripts stay correct when they are edited as a researcher would edit them."""

import json
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from agents import get_weights
from helpers import (
    find_differences,
    for_both_backends,
    for_scripts,
    is_jax,
    load_script,
    read_checkpoint,
    resume,
    select_live_action,
    train,
)

from cleanrl import RunError, load_policy


def assert_resume_is_exact(script, **flags):
    uninterrupted, stopped = train(script, **flags), train(script, stop_at=60, **flags)
    resumed = resume(script, stopped.directory)
    assert not find_differences(uninterrupted.directory, resumed.directory)
    return resumed


def add_state(initial_value, update):
    """The edits that give the normalizer a checkpointed attribute `extra`."""
    return [
        ('"discounted_returns")', '"discounted_returns", "extra")'),
        ("        self.obs_moments = Run", f"        self.extra = {initial_value}\n        self.obs_moments = Run"),
        ("        is_frozen =", f"        self.extra = {update}\n        is_frozen ="),
    ]


@pytest.mark.parametrize("name", ["td3", "ppo_jax"])
def test_renamed_attribute_is_refused_on_resume(edit_script, name):
    directory = train(load_script(name), stop_at=60, normalize_obs=True).directory
    before = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(RunError, match="the checkpoint has no normalizer/obs_statistics/count"):
        resume(edit_script(name, ("obs_moments", "obs_statistics")), directory)
    with pytest.raises(RunError, match="keys that the script does not: normalizer/discounted_returns"):
        resume(
            edit_script(name, (', "discounted_returns")', ')\n    constant_names = ("discounted_returns",)')), directory
        )
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "initial_value", "update"),
    [
        ("td3", "False", "self.extra or self.obs_moments.count == 10"),
        ("td3", "np.float64(0)", "self.extra + np.float64(0.5)"),
        ("td3", "0", "self.extra + obs[0, 0]"),
        ("td3", "torch.zeros(2)", "self.extra + torch.randn(2)"),
        ("td3", "0.0", "self.extra + np.random.normal()"),
        ("ppo_jax", "jax.random.key(0)", "jax.random.split(self.extra)[0]"),
    ],
)
def test_added_state_resumes_exactly(edit_script, name, initial_value, update):
    resumed = assert_resume_is_exact(edit_script(name, *add_state(initial_value, update)), normalize_obs=True)
    assert read_checkpoint(resumed.directory)["normalizer/extra"].any()


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (add_state("{1, 2}", "self.extra"), "cannot save normalizer/extra of type set"),
        (add_state("0", "self.extra + 1")[1:], "Normalizer.extra would not be saved: add it to state_names"),
        ([("self.discounted_returns", "self.returns")], "Normalizer.returns would not be saved"),
    ],
)
def test_unsupported_or_undeclared_state_is_an_error(edit_script, edits, message):
    with pytest.raises(RunError, match=message):
        train(edit_script("td3", *edits))
    assert not Path("runs").exists()


OPTIMIZERS = [
    "ASGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_any_torch_optimizer_is_annealed_and_resumed_exactly(edit_script, optimizer):
    script = edit_script("td3", ("= Adam(", f"= torch.optim.{optimizer}("))
    agent = assert_resume_is_exact(script, anneal_lr=True).agent
    assert type(agent.actor_optimizer) is getattr(torch.optim, optimizer)
    assert agent.critic_optimizer.param_groups[0]["lr"] == pytest.approx(3e-4 / 50)  # the last of 50 rounds


def test_another_optimizer_is_refused_on_resume(edit_script):
    directory = train(load_script("td3"), stop_at=60).directory
    with pytest.raises(RunError, match="expected AdamW, got Adam"):
        resume(edit_script("td3", ("= Adam(", "= torch.optim.AdamW(")), directory)


@pytest.mark.parametrize(
    "chain",
    [
        "optax.adamw(args.learning_rate)",
        "optax.chain(optax.clip_by_global_norm(1), optax.add_noise(0.01, 0.5, jax.random.key(0)), optax.lion(1e-4))",
        "optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(0.01, 200), momentum=0.9)",
    ],
)
def test_any_optax_chain_is_annealed_and_resumed_exactly(edit_script, chain):
    script = edit_script("ddpg_jax", ("optax.adam(args.learning_rate)", chain))
    assert assert_resume_is_exact(script, anneal_lr=True).agent.state.critic.lr_fraction == pytest.approx(1 / 50)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("td3", ("layers.append(nn.ReLU())", "layers += [nn.ReLU(), nn.Dropout(0.3)]")),
        ("sac", ("layers.append(nn.ReLU())", "layers += [nn.ReLU(), nn.Dropout(0.3)]")),
        ("ppo", ("nn.Tanh()]", "nn.Tanh(), nn.Dropout(0.3)]")),
    ],
)
def test_dropout_resumes_exactly_and_is_off_when_acting(edit_script, name, edit):
    result = assert_resume_is_exact(edit_script(name, edit))
    obs = np.ones((20, 2))
    actions = select_live_action(result, obs)
    np.testing.assert_allclose(actions, load_policy(result.directory).predict(obs)[0], atol=1e-5)
    assert np.ptp(actions, axis=0).max() < 1e-6 and result.agent.actor.training


def test_batch_norm_acts_on_one_observation_and_reaches_the_targets(edit_script):
    script = edit_script("td3", ("layers.append(nn.ReLU())", "layers += [nn.BatchNorm1d(hidden_size), nn.ReLU()]"))
    result = assert_resume_is_exact(script)
    running_mean = result.agent.actor.net[1].running_mean
    assert running_mean.any() and result.agent.target_actor.net[1].running_mean.equal(running_mean)
    obs = np.random.default_rng(0).normal(size=(5, 2))
    np.testing.assert_allclose(select_live_action(result, obs[:1]), select_live_action(result, obs)[:1], atol=1e-5)


def test_gradient_penalty_agrees_with_stock_layers(edit_script, monkeypatch):
    monkeypatch.setattr("cleanrl.runtime.torch_kernels.USES_ONEDNN", torch.backends.mkldnn.is_available())
    penalty = """action = batch.action.clone().requires_grad_()
        [gradient] = torch.autograd.grad(self.critic(batch.obs, action).sum(), action, create_graph=True)
        loss = 100 * gradient.square().mean() + nn.functional.mse_loss("""
    edit = ("loss = nn.functional.mse_loss(", penalty)
    scripts = edit_script("ddpg", edit), edit_script("ddpg", edit, ("FastSequential(", "nn.Sequential("))
    fast, stock, unpenalized = (get_weights(train(script).agent) for script in (*scripts, load_script("ddpg")))
    for name, weight in stock.items():
        np.testing.assert_allclose(fast[name], weight, atol=1e-5, err_msg=name)
    assert abs(stock["critic.layer0.weight"] - unpenalized["critic.layer0.weight"]).max() > 1e-3


@pytest.mark.parametrize("name", ["action_scale", "action_bias"])
def test_actor_buffers_scale_the_actions(script, name):
    def corrupt_buffer(run):
        if run.envs.global_step == 50:
            getattr(run.components["agent"].actor, name)[:] = np.nan

    with pytest.raises(RunError, match="step 50: the action is not finite"):
        train(script, step_hook=corrupt_buffer)


@for_both_backends
def test_learning_rate_edited_in_config_is_refused(script):
    directory = train(script, stop_at=60).directory
    config = json.loads((directory / "config.json").read_text())
    config["args"]["learning_rate"] = 0.1
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(RunError, match="--learning-rate contradicts the saved run, which has 0.0003"):
        resume(script, directory)


@for_scripts("td3", "ppo", "td3_jax")
def test_process_wide_settings_are_restored(script, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    threads_before = {thread for thread in threading.enumerate() if "tqdm" not in thread.name}
    denormals = []
    train(script, step_hook=lambda run: denormals.append(np.float32(1e-37) * np.float32(1e-3)))
    assert is_jax(script) or not np.array(denormals).view(np.int32).any()
    assert np.float32(1e-37) * np.float32(1e-3) > 0 and torch.get_num_threads() == 2
    assert {thread for thread in threading.enumerate() if "tqdm" not in thread.name} <= threads_before
