"""Constructing an agent without a run, and updating it on given batches and noise, in either framework."""

import re
import weakref
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import torch
from helpers import get_algorithm, is_jax

from cleanrl.runtime.jax_backend import set_lr_fraction

compiled_updates = weakref.WeakKeyDictionary()


def make_agent(script, obs_size=4, low=(-1, 0, 10), high=(1, 5, 14), **flags):
    if get_algorithm(script) == "td7":  # its priority tree must fit `make_update_inputs`
        flags = dict(buffer_size=1000, batch_size=64) | flags
    args = script.Args(**dict(cuda=False, hidden_sizes=(16, 16)) | flags)
    with script.use_device(args) as device:
        agent_class = getattr(script, get_algorithm(script).upper())
        return agent_class(args, obs_size, np.array(low, float), np.array(high, float), device)


def map_weight_keys(state):
    """The key of each network weight, by a name such as critics.1.layer2.bias that both frameworks share."""
    keys = {}
    layer_numbers = {}
    for key in state:
        if re.search("optimizer|opt_state|action_(scale|bias)|perturbed|checkpoint", key) or not re.search(
            "(weight|kernel|bias|log_...+)$", key
        ):
            continue
        name = re.sub(r"^state/|\b(learner|temperature|params|networks)[./]", "", key).replace("/", ".")
        match = re.fullmatch(r"(.+?)\.((?:net\.|features\.|Dense_)?\d+)\.(weight|kernel|bias)", name)
        if match:
            numbers = layer_numbers.setdefault(match[1], {})
            number = numbers.setdefault(match[2], len(numbers))
            name = f"{match[1]}.layer{number}.{match[3].replace('kernel', 'weight')}"
        keys[name] = key
    return keys


def get_weights(agent):
    """A copy of the networks' weights, in PyTorch's layout."""
    state = agent.state_dict()
    return {
        name: np.array(state[key].T if "kernel" in key else state[key]) for name, key in map_weight_keys(state).items()
    }


def set_weights(agent, weights):
    state = agent.state_dict()
    keys = map_weight_keys(state)
    agent.load_state_dict(state | {keys[name]: x.T if "kernel" in keys[name] else x for name, x in weights.items()})


def get_output_layer(weights):
    return max(name.split(".")[1] for name in weights if name.startswith("actor.layer"))


def get_actor_output_bias(agent):
    weights = get_weights(agent)
    return weights[f"actor.{get_output_layer(weights)}.bias"].tolist()


def set_output(agent, values, network="actor"):
    """Make a network, and its target, output `values` for every input."""
    weights = get_weights(agent)
    weights = {name: 0 * x for name, x in weights.items() if f"{network}.{get_output_layer(weights)}" in name}
    for name, array in weights.items():
        if name.endswith("bias"):
            array[: len(values)] = values
    set_weights(agent, weights)


def to_tensor(script, array, device="cpu"):
    return np.asarray(array, np.float32) if is_jax(script) else torch.tensor(np.float32(array), device=device)


def make_update_inputs(script, seed=0, count=2, size=64, obs_size=4):
    """`count` random batches, the noise for them, and the other arguments of `agent.update`, as NumPy arrays."""
    rng = np.random.default_rng(seed)

    def draw_normal(*shape):
        return rng.standard_normal((count, size, *shape), np.float32)

    if get_algorithm(script) == "ppo":
        fields = [draw_normal(obs_size), draw_normal(3), draw_normal() / 2 - 4.3, draw_normal(), draw_normal()]
        return SimpleNamespace(fields=fields, noise=None, others=[])
    discount = np.float32(0.9) * (draw_normal() < 1)
    fields = [draw_normal(obs_size), np.tanh(draw_normal(3)), draw_normal(obs_size), draw_normal(), discount]
    noise = np.stack([draw_normal(3), draw_normal(3)]) if get_algorithm(script) == "sac" else 2 * draw_normal(3)
    others = {
        "sac": [np.full(count, 0.05, np.float32)],
        "td7": [np.arange(size, dtype=np.int32)],
        "d4pg": [np.zeros(1), np.ones((count, size), np.float32), np.linspace(-5, 5, 51, dtype=np.float32)],
    }
    return SimpleNamespace(fields=fields, noise=noise, others=others.get(get_algorithm(script), []))


def run_jax_update(script, agent, inputs, lr_fraction):
    def update(state, fields, noise, others, lr_fraction):
        state = set_lr_fraction(state, lr_fraction)
        if get_algorithm(script) == "ppo":
            return agent.update(state, *fields)
        replay = SimpleNamespace(sample=lambda *_: script.Batch(*fields), gather=lambda _: script.Batch(*fields))
        if get_algorithm(script) == "td7":  # it samples one batch at a time
            replay = mock.Mock(size=64, **{"gather.side_effect": list(map(script.Batch, *fields, strict=True))})
        with mock.patch("jax.random.normal", return_value=noise):
            return agent.update(state, replay, None, None, *others)

    update = compiled_updates.setdefault(agent, jax.jit(update))
    with jax.default_matmul_precision("highest"):
        agent.state, metrics = update(agent.state, inputs.fields, inputs.noise, inputs.others, np.float32(lr_fraction))
    return metrics


def run_torch_update(script, agent, inputs, lr_fraction):
    for group in (group for optimizer in agent.get_optimizers() for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * lr_fraction
    agent.actor_copy.is_stale = True
    fields = [agent.to_device(field) for field in inputs.fields]
    if get_algorithm(script) == "ppo":
        return agent.update(*fields)
    batches = list(map(script.Batch, *fields, strict=True))
    replay_buffer = mock.Mock(device_size=64, **{"sample.side_effect": batches, "gather.side_effect": batches})
    with mock.patch("torch.randn_like", side_effect=list(agent.to_device(inputs.noise).flatten(0, -3))):
        return agent.update(replay_buffer, None, None, *map(agent.to_device, inputs.others))


def run_update(script, agent, inputs, lr_fraction=1.0):
    """Run one update, and return its scalar metrics."""
    agent.args.policy_frequency = len(inputs.fields[0])
    metrics = (run_jax_update if is_jax(script) else run_torch_update)(script, agent, inputs, lr_fraction)
    return {name: value.item() for name, value in metrics.items() if value.ndim == 0}
