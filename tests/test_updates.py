"""The updates: the two frameworks against each other, against Stable-Baselines3 and against hand calculations."""

from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from agents import get_weights, make_agent, make_update_inputs, run_update, set_output, set_weights
from helpers import TORCH, for_scripts, get_algorithm, load_script
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples, RolloutBufferSamples

PARITY = [("ddpg", {"tau": 0.3}), ("td3", {"tau": 0.3}), ("sac", {}), ("sac", {"autotune": False}), ("ppo", {})]
PARITY += [("ppo", dict(norm_adv=False, clip_vloss=False, ent_coef=0.1, max_grad_norm=100.0))]
PARITY += [(name, dict(anneal_lr=True, layer_norm=True, tau=0.3)) for name in ("ddpg", "td3", "sac")]


@pytest.mark.parametrize(("name", "flags"), PARITY)
def test_frameworks_agree_on_losses_and_weights(name, flags):
    torch_script, jax_script = load_script(name), load_script(f"{name}_jax")
    torch_agent, jax_agent = make_agent(torch_script, **flags), make_agent(jax_script, **flags)
    initial_weights = get_weights(torch_agent)
    assert initial_weights.keys() == get_weights(jax_agent).keys()
    set_weights(jax_agent, initial_weights)
    changed_keys = set() if flags.get("autotune", True) else {"log_alpha"}
    for seed in range(3):
        inputs = make_update_inputs(torch_script, seed)
        lr_fraction = 1 - seed / 3 if flags.get("anneal_lr") else 1.0
        expected = run_update(torch_script, torch_agent, inputs, lr_fraction)
        assert run_update(jax_script, jax_agent, inputs, lr_fraction) == pytest.approx(expected, abs=1e-5)
        changed_keys |= {
            key for key, x in get_weights(torch_agent).items() if abs(x - initial_weights[key]).max() > 1e-5
        }
    assert changed_keys == initial_weights.keys()
    jax_weights = get_weights(jax_agent)
    for key, weight in get_weights(torch_agent).items():
        np.testing.assert_allclose(jax_weights[key], weight, rtol=0, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", TORCH)
def test_frameworks_have_the_same_flags_and_initialization(name):
    scripts = load_script(name), load_script(f"{name}_jax")
    jax_flags = vars(scripts[1].Args(exp_name="")) | dict(torch_deterministic=True, cudagraphs=False)
    assert vars(scripts[0].Args(exp_name="")) == jax_flags
    torch_weights, jax_weights = (get_weights(make_agent(x, obs_size=50, hidden_sizes=(256, 256))) for x in scripts)
    for key, weight in torch_weights.items():
        if weight.size >= 256:
            assert jax_weights[key].std() == pytest.approx(weight.std(), rel=0.15), key


@for_scripts("td3", "td3_jax", "ddpg", "ddpg_jax", "sac", "sac_jax", "ppo", "ppo_jax")
def test_one_round_equals_its_batches_one_at_a_time(script):
    # With the actor's effect on the targets removed, the critics see the same sequence either way.
    algorithm = get_algorithm(script)
    flags = {"ppo": {}, "sac": dict(policy_lr=0.0, autotune=False)}.get(algorithm, dict(tau=0.0))
    batched, sequential = make_agent(script, **flags), make_agent(script, **flags)
    inputs = make_update_inputs(script, count=3)
    run_update(script, batched, inputs)
    for index in range(3):
        single = SimpleNamespace(
            fields=[field[[index]] for field in inputs.fields],
            noise=None if inputs.noise is None else inputs.noise[..., [index], :, :],
            others=[other[[index]] for other in inputs.others],
        )
        run_update(script, sequential, single)
    for name, weight in get_weights(batched).items():
        if "critic" in name or algorithm == "ppo":
            np.testing.assert_allclose(get_weights(sequential)[name], weight, atol=1e-6, err_msg=name)


def make_peer(peer_class, **options):
    env = gym.Env()
    env.observation_space, env.action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Box(-1, 1, (3,))
    peer = peer_class("MlpPolicy", env, gamma=0.9, device="cpu", **options)
    peer.set_logger(Logger(None, []))
    return peer


def list_parameters(*modules):
    return [parameter for module in modules for parameter in module.parameters()]


def copy_parameters(sources, destinations):
    for source, destination in zip(sources, destinations, strict=True):
        destination.data.copy_(source)


def queue_replay_samples(peer, inputs):
    samples = [
        ReplayBufferSamples(obs, action, next_obs, (discount[:, None] == 0).float(), reward[:, None])
        for obs, action, next_obs, reward, discount in zip(*map(torch.tensor, inputs.fields), strict=True)
    ]
    peer.replay_buffer.sample = mock.Mock(side_effect=samples)


@for_scripts("ddpg", "td3")
def test_updates_agree_with_stable_baselines3(script):
    """Its TD3 with one critic and no smoothing is DDPG. Our defaults are spelled out, so this pins them too."""
    agent, is_td3 = make_agent(script), get_algorithm(script) == "td3"
    flags = dict(learning_rate=3e-4, tau=0.005, policy_delay=2, target_policy_noise=0.2, target_noise_clip=0.5 * is_td3)
    peer = make_peer(sb3.TD3, buffer_size=1, policy_kwargs=dict(net_arch=[16, 16], n_critics=1 + is_td3), **flags)
    critic, target_critic = (agent.critics, agent.target_critics) if is_td3 else (agent.critic, agent.target_critic)
    ours = list_parameters(agent.actor, critic, agent.target_actor, target_critic)
    theirs = list_parameters(peer.actor, peer.critic, peer.actor_target, peer.critic_target)
    copy_parameters(ours, theirs)
    for seed in range(20):
        inputs = make_update_inputs(script, seed)
        queue_replay_samples(peer, inputs)
        torch.manual_seed(seed)
        peer.train(gradient_steps=2)
        torch.manual_seed(seed)  # draws the same smoothing noise again
        inputs.noise = torch.stack([torch.randn(64, 3), torch.randn(64, 3)]).numpy()
        run_update(script, agent, inputs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


@for_scripts("sac")
@pytest.mark.parametrize(("autotune", "update_count"), [(False, 20), (True, 1)])
def test_sac_update_agrees_with_stable_baselines3(script, autotune, update_count):
    """It clips the log standard deviation, which we squash, so its actor gets our squashing.

    Its temperature loss is linear in log(alpha), and ours in alpha, so the gradients agree only at the start.
    """
    agent = make_agent(script, q_lr=3e-4, autotune=autotune)
    options = dict(ent_coef="auto" if autotune else 0.2, tau=0.05, policy_kwargs=dict(net_arch=[16, 16]))
    peer = make_peer(sb3.SAC, buffer_size=1, learning_rate=3e-4, **options)
    peer.actor.log_std.register_forward_hook(lambda layer, inputs, output: -1.5 + 3.5 * output.tanh())
    peer.actor.action_dist.epsilon = 0
    peer.critic.optimizer.param_groups[0]["eps"] /= 2  # its critic loss is half of ours

    def list_our_parameters():
        *hidden, weight, bias = agent.actor.parameters()
        heads = [weight[:3], bias[:3], weight[3:], bias[3:]]
        return [*hidden, *heads, *list_parameters(agent.critics, agent.target_critics)]

    theirs = list_parameters(peer.actor, peer.critic, peer.critic_target)
    copy_parameters(list_our_parameters(), theirs)
    for seed in range(update_count):
        inputs = make_update_inputs(script, seed, count=1)
        queue_replay_samples(peer, inputs)
        torch.manual_seed(seed)
        peer.train(gradient_steps=1)
        torch.manual_seed(seed)
        actor_noise, critic_noise = torch.randn(1, 64, 3), torch.randn(1, 64, 3)
        inputs.noise = torch.stack([critic_noise, actor_noise]).numpy()
        metrics = run_update(script, agent, inputs)
        logged = peer.logger.name_to_value
        expected = logged["train/critic_loss"], logged["train/actor_loss"]
        assert (metrics["qf_loss"], metrics["actor_loss"]) == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(list_our_parameters(), theirs, rtol=0, atol=1e-5)
    assert not autotune or agent.log_alpha.item() == pytest.approx(peer.log_ent_coef.item(), rel=1e-4)


@for_scripts("ppo")
def test_ppo_update_agrees_with_stable_baselines3(script):
    """Its value loss is not halved, and its value clipping is another formula, so that is off."""
    agent = make_agent(script, clip_vloss=False, ent_coef=0.01)
    options = dict(learning_rate=3e-4, clip_range=0.2, max_grad_norm=0.5, vf_coef=0.25, ent_coef=0.01, n_epochs=1)
    peer = make_peer(sb3.PPO, policy_kwargs=dict(net_arch=[16, 16]), **options)
    policy, layers = peer.policy, peer.policy.mlp_extractor
    theirs = [
        policy.log_std,
        *list_parameters(layers.policy_net, policy.action_net, layers.value_net, policy.value_net),
    ]
    copy_parameters(agent.parameters, theirs)
    for seed in range(20):
        inputs = make_update_inputs(script, seed)
        samples = [
            RolloutBufferSamples(obs, action, value, log_prob, advantage, value + advantage)
            for obs, action, log_prob, value, advantage in zip(*map(torch.tensor, inputs.fields), strict=True)
        ]
        peer.rollout_buffer.get = mock.Mock(return_value=samples)
        peer.train()
        metrics = run_update(script, agent, inputs)
        names = "policy_gradient_loss", "value_loss", "approx_kl", "clip_fraction"
        expected = [peer.logger.name_to_value[f"train/{name}"] for name in names]
        actual = [metrics["policy_loss"], 2 * metrics["value_loss"], metrics["approx_kl"], metrics["clipfrac"]]
        assert actual == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(agent.parameters, theirs, rtol=0, atol=1e-6)


@for_scripts("ddpg", "td3", "sac")
def test_td_target_by_hand(script):
    algorithm = get_algorithm(script)
    agent = make_agent(script, **dict(autotune=False) if algorithm == "sac" else {})
    for network, value in {"target_critic": 5, "target_critics.0": 5, "target_critics.1": 3}.items():
        set_output(agent, [value], network)
    set_output(agent, [0])  # for SAC: mean 0 and log-std -1.5, so at no noise the log-density is 3 x 0.58106
    batch = script.Batch(None, torch.ones(2, 3), torch.ones(2, 4), torch.tensor([1.0, 2.0]), torch.tensor([0.9, 0.0]))
    with mock.patch("torch.randn_like", torch.zeros_like):
        target = agent.compute_td_target(batch)
    expected = {"ddpg": 1 + 0.9 * 5, "td3": 1 + 0.9 * 3, "sac": 1 + 0.9 * (3 - 0.2 * 3 * 0.58106)}[algorithm]
    assert target.tolist() == pytest.approx([expected, 2], abs=1e-4)


@for_scripts("td3")
def test_actor_uses_the_first_critic_and_targets_are_polyak_averaged(script):
    agent = make_agent(script, tau=0.25)
    set_output(agent, [7], "critics.0")
    set_output(agent, [2], "critics.1")
    assert agent.compute_actor_loss(torch.ones(5, 4)).item() == -7
    before = get_weights(agent)
    run_update(script, agent, make_update_inputs(script))
    after = get_weights(agent)
    target_names = [name for name in after if name.startswith("target_")]
    assert len(target_names) == 18
    for name in target_names:
        np.testing.assert_allclose(after[name], 0.75 * before[name] + 0.25 * after[name[7:]], atol=1e-6)


@for_scripts("sac")
def test_sac_log_density_agrees_with_torch_distributions(script):
    actor, obs, noise = make_agent(script).actor, torch.randn(9, 4), torch.randn(9, 3)
    action, log_prob = actor(obs, noise)
    mean, raw_log_std = actor.net(obs).chunk(2, -1)
    normal = torch.distributions.Normal(mean, (-5 + 7 * (raw_log_std.tanh() + 1) / 2).exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(-1), atol=1e-4, rtol=0)


@for_scripts("sac", "sac_jax")
@pytest.mark.parametrize(("target_entropy", "sign"), [(-30, -1), (30, 1)])
def test_temperature_moves_the_entropy_towards_its_target(script, target_entropy, sign):
    agent = make_agent(script)
    agent.target_entropy = target_entropy
    assert np.sign(run_update(script, agent, make_update_inputs(script))["alpha"] - 1) == sign
