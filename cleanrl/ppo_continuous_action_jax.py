# /// script
# requires-python = ">=3.14"
# dependencies = ["jax>=0.11", "flax>=0.12", "optax>=0.2.9", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3",
#                 "numpy>=2.6", "tyro>=1.0.17", "filelock", "psutil", "safetensors>=0.8", "tensorboard", "tqdm"]
# ///
"""PPO in JAX: Schulman et al. (2017), https://arxiv.org/abs/1707.06347.

A Gaussian policy collects a rollout, and then takes many gradient steps on it. The objective is clipped, so that no
step gains from moving an action's probability far from what it was when the action was taken.

    python ppo_continuous_action_jax.py --env-id Pendulum-v1 --total-timesteps 1e5 --gamma 0.9 --learning-rate 0.001
"""

from __future__ import annotations

import itertools
import json
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import tyro
from filelock import FileLock
from flax.traverse_util import flatten_dict
from jax import Array
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train PPO on a Gymnasium env with a bounded Box of actions."""

    env_id: str = "HalfCheetah-v5"  # a Gymnasium id; my_module:MyEnv-v0 imports my_module.py first
    total_timesteps: Size = 1_000_000  # transitions to collect, over all envs
    num_envs: Size = 1  # envs stepped together
    async_envs: bool = False  # give each env its own process
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    initial_std: Positive = 1.0  # the actions' deviation at the start, in half action ranges
    learning_rate: Positive = 3e-4  # Adam's step size
    gamma: Fraction = 0.99  # discount per step
    gae_lambda: Fraction = 0.95  # 0 trusts the critic after one step; 1 sums rewards to the end of the episode
    anneal_lr: bool = True  # lower the step size linearly towards 0
    num_steps: Size = 2048  # steps of each env per rollout
    num_minibatches: Size = 32  # gradient steps per epoch
    update_epochs: Size = 10  # passes over each rollout
    norm_adv: bool = True  # standardize the advantages within each minibatch
    clip_coef: Positive = 0.2  # how far the probability ratio may move from 1 and still gain
    clip_vloss: bool = True  # clip the change in value by the same amount
    ent_coef: NonNegative = 0.0  # weight of the entropy bonus
    vf_coef: NonNegative = 0.5  # weight of the value loss
    max_grad_norm: Positive = 0.5  # limit on the length of the whole gradient
    target_kl: float | None = None  # skip a rollout's remaining epochs once the policy has moved this far
    normalize_obs: bool = True  # standardize observations by their running mean and deviation
    normalize_reward: bool = True  # divide rewards by the running deviation of the discounted return
    # --- Run flags (shared from td3_continuous_action.py)
    obs_norm_warmup: Count = 0  # steps of random actions that fill the observation statistics first
    freeze_obs_norm: bool = False  # keep the observation statistics fixed after that warm-up
    env_kwargs: Json = field(default_factory=dict)  # keyword arguments for the env, as a JSON object
    seed: Count = 1  # the same seed gives the same run
    cuda: bool = True  # train on a GPU if there is one
    exp_name: str = Path(__file__).stem  # names the run folder, and groups runs in plots
    runs_dir: str = "runs"  # where run folders go
    track: bool = False  # log to Weights & Biases as well as TensorBoard
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B user or team
    capture_video: bool = False  # film the first episode of each evaluation
    eval_frequency: Count = 0  # steps between evaluations; there is always one at the end
    eval_episodes: Size = 10  # episodes per evaluation
    save_model: bool = True  # write the policy and the checkpoint: every five minutes, when stopped and at the end
    checkpoint_frequency: Count = 0  # also write them every this many steps
    resume: str | None = None  # a run folder to continue, with the flags that it was started with


# --- The preset (shared from ppo_continuous_action.py)
FAST: dict[str, Any] = dict(  # what --preset fast sets; from Python, Args(**FAST)
    total_timesteps=1_500_000,
    num_envs=16,  # one call of the actor serves sixteen steps
    num_steps=128,
    num_minibatches=8,  # fewer, larger and longer gradient steps
    learning_rate=6e-4,
    initial_std=0.5,  # at 1, a third of the actions are clipped, and the first gait found is often a poor one
    clip_vloss=False,
)


# --- Networks (shared from ppo_continuous_action_jax.py)
def mlp(x: Array, *sizes: int, head_gain: float) -> Array:
    """Tanh layers that start orthogonal, with no bias."""
    for size in sizes[:-1]:
        x = nn.tanh(nn.Dense(size, kernel_init=nn.initializers.orthogonal(np.sqrt(2)))(x))
    return nn.Dense(sizes[-1], kernel_init=nn.initializers.orthogonal(head_gain))(x)


class Critic(nn.Module):
    """V(observation)."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        return mlp(obs, *self.hidden_sizes, 1, head_gain=1).squeeze(-1)


class Actor(nn.Module):
    """A Gaussian over the unit box, [-1, 1] in each dimension. Owns the map from there to the env's box."""

    low: np.ndarray
    high: np.ndarray
    hidden_sizes: tuple[int, ...]
    initial_std: float

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        """The mean action."""
        if self.is_initializing():
            self.param("log_std", nn.initializers.constant(np.log(self.initial_std)), len(self.low))
            self.put_variable("bounds", "action_scale", (self.high - self.low) / 2)
            self.put_variable("bounds", "action_bias", (self.high + self.low) / 2)
        return mlp(obs, *self.hidden_sizes, len(self.low), head_gain=0.01)  # every mean starts near the midpoint


# --- Action bounds (shared from td3_continuous_action.py)
def to_env(action: Any, bounds: dict[str, np.ndarray]) -> np.ndarray:
    """From the unit box to the env's, in float64. The midpoint is added here, once: noise never carries it."""
    return bounds["action_bias"] + bounds["action_scale"] * action


# --- Normalization (shared from td3_continuous_action.py)
def merge_moments(moments: np.ndarray, count: int, batch: np.ndarray) -> np.ndarray:
    """The (mean, variance) of `count` samples, with a batch added. Welford's update stays accurate far from zero."""
    batch, total = batch.astype(np.float64), count + len(batch)
    old_mean = moments[0] if count else batch[0]
    deviation = batch - old_mean
    mean = old_mean + deviation.sum(0) / total
    return np.array([mean, (moments[1] * count + (deviation * (batch - mean)).sum(0)) / total])


def standardize(x: Any, stats: Any) -> Any:
    """Apply `stats`, a (mean, deviation) pair or None, to an array on the host or on the device."""
    return x if stats is None else ((x - stats[0]) / stats[1]).clip(-10, 10)


class Normalizer:
    """One set of running statistics for all envs. Only the `update` methods change them."""

    def __init__(self, args: Args, obs_size: int) -> None:
        self.args, self.obs_count, self.return_count = args, 0, 0
        self.obs_moments, self.return_moments = np.repeat([[0.0], [1.0]], obs_size, 1), np.array([0.0, 1.0])
        self.returns = np.zeros(args.num_envs)  # each env's discounted sum of the rewards in its episode so far

    def update_obs(self, obs: np.ndarray) -> None:
        if self.args.normalize_obs and not (self.args.freeze_obs_norm and self.obs_count >= self.args.obs_norm_warmup):
            self.obs_moments = merge_moments(self.obs_moments, self.obs_count, obs)
            self.obs_count += len(obs)

    def update_returns(self, rewards: np.ndarray, episode_steps: np.ndarray) -> None:
        """Take in consecutive steps, shaped (steps, envs). An env's sum starts again with each of its episodes."""
        if self.args.normalize_reward:
            returns = np.empty(rewards.shape)
            for t, discount in enumerate(self.args.gamma * (episode_steps > 0)):
                returns[t] = self.returns = rewards[t] + discount * self.returns
            self.return_moments = merge_moments(self.return_moments, self.return_count, returns.ravel())
            self.return_count += returns.size

    def obs_stats(self) -> np.ndarray | None:
        mean, variance = self.obs_moments[0], self.obs_moments[1]
        return np.array([mean, np.sqrt(variance + 1e-8)], np.float32) if self.args.normalize_obs else None

    def reward_stats(self) -> np.ndarray | None:
        """Rewards are scaled but not shifted: a shift would change whether it pays to end an episode."""
        return np.array([0, np.sqrt(self.return_moments[1] + 1e-8)], np.float32) if self.args.normalize_reward else None


# --- Rollout (shared from ppo_continuous_action.py)
class Rollout:
    """`num_steps` steps of every env, with observations as the actor saw them and actions before clipping."""

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        shape, self.size = (args.num_steps, args.num_envs), 0
        needed = 4 * args.num_steps * args.num_envs * (4 * obs_size + 4 * action_size)  # with the learner's copies
        require_memory(needed, psutil.virtual_memory().available, "--num-steps or --num-envs")
        self.obs, self.next_obs = (np.zeros((*shape, obs_size), np.float32) for _ in range(2))
        self.action, self.noise = (np.zeros((*shape, action_size), np.float32) for _ in range(2))
        self.reward, self.terminated, self.episode_step = (np.zeros(shape, dtype) for dtype in (float, bool, int))

    def add(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, step: Transition) -> None:
        t, self.size = self.size, self.size + 1
        self.obs[t], self.action[t], self.next_obs[t] = obs, action, next_obs
        self.reward[t], self.terminated[t], self.episode_step[t] = step.reward, step.terminated, step.episode_step


def estimate_advantages(
    rollout: Rollout, reward: np.ndarray, value: np.ndarray, next_value: np.ndarray, args: Args
) -> np.ndarray:
    """GAE. A time limit ends the sum, as a termination does, but it keeps the last observation's value."""
    advantage = reward + args.gamma * next_value * ~rollout.terminated - value  # the one-step errors
    decay = args.gamma * args.gae_lambda * (rollout.episode_step > 0)
    for t in reversed(range(1, len(advantage))):
        advantage[t - 1] += decay[t] * advantage[t]
    return advantage.astype(np.float32)


def shuffle(size: int, num_minibatches: int, rng: np.random.Generator) -> np.ndarray:
    """A row of indices for each minibatch. What does not divide evenly sits this epoch out."""
    return rng.permutation(size)[size % num_minibatches :].reshape(num_minibatches, -1)


# --- PPO's losses (shared from ppo_continuous_action_jax.py)
class Batch(NamedTuple):
    obs: Array
    action: Array
    log_prob: Array  # this and the value are from before the update
    value: Array
    advantage: Array


class State(NamedTuple):
    actor: Any
    critic: Any
    optimizer: Any


class Learner:
    """The networks and their losses. Everything here is in the unit box, so the env's units never matter."""

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: Any) -> None:
        # Adam's step is left at 1 here, and scaled by the annealed learning rate when it is taken.
        self.args, clipping = args, optax.clip_by_global_norm(args.max_grad_norm)
        self.optimizer = optax.flatten(optax.chain(clipping, optax.adam(1.0, eps=1e-5)))
        actor, critic = Actor(low, high, args.hidden_sizes, args.initial_std), Critic(args.hidden_sizes)
        self.actor, self.critic = jax.jit(partial(forward, actor)), jax.jit(partial(forward, critic))
        obs, keys = np.zeros(obs_size), jax.random.split(jax.random.key(args.seed), 2)
        variables = actor.init(keys[0], obs)
        self.bounds = variables["bounds"]  # not trained, and kept on the host, where float64 is
        weights = variables["params"], critic.init(keys[1], obs)["params"]
        self.state = to_device(State(*weights, self.optimizer.init(weights)), device)

    def log_prob(self, actor: Any, obs: Any, action: Any) -> tuple[Array, Array]:
        """The actions' log-densities, and the entropy, which is the same for every observation."""
        entropy = actor["log_std"].sum() + action.shape[-1] * np.log(2 * np.pi * np.e) / 2
        distance = jnp.square((action - self.actor(actor, obs)) / jnp.exp(actor["log_std"])).sum(-1)
        return (action.shape[-1] - distance) / 2 - entropy, entropy

    def policy_loss(self, log_ratio: Array, advantage: Array) -> Array:
        """Minus the clipped surrogate objective."""
        if self.args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
        ratio, clip = jnp.exp(log_ratio), self.args.clip_coef
        return -jnp.minimum(ratio * advantage, ratio.clip(1 - clip, 1 + clip) * advantage).mean()

    def value_loss(self, change: Array, advantage: Array) -> Array:
        """Half the squared error. The target is the old value plus the advantage, so it asks for that change."""
        error = (change - advantage) ** 2
        if self.args.clip_vloss:
            error = jnp.maximum(error, (change.clip(-self.args.clip_coef, self.args.clip_coef) - advantage) ** 2)
        return error.mean() / 2

    def loss(self, weights: tuple[Any, Any], batch: Batch) -> tuple[Array, dict[str, Array]]:
        actor, critic = weights
        log_prob, entropy = self.log_prob(actor, batch.obs, batch.action)
        policy_loss = self.policy_loss(log_ratio := log_prob - batch.log_prob, batch.advantage)
        value_loss = self.value_loss(self.critic(critic, batch.obs) - batch.value, batch.advantage)
        loss = policy_loss + self.args.vf_coef * value_loss - self.args.ent_coef * entropy
        return loss, dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, old_approx_kl=-log_ratio)

    def update(self, state: State, minibatches: Batch, learning_rate: Any) -> tuple[State, dict[str, Array]]:
        """One epoch: a gradient step on each minibatch."""

        def step(state: State, batch: Batch) -> tuple[State, dict[str, Array]]:
            grads, metrics = jax.grad(self.loss, has_aux=True)(weights := (state.actor, state.critic), batch)
            changes, optimizer = self.optimizer.update(grads, state.optimizer)
            actor, critic = jax.tree.map(lambda weight, change: weight + learning_rate * change, weights, changes)
            return State(actor, critic, optimizer), metrics

        state, metrics = jax.lax.scan(step, state, minibatches)
        ratio_change = jnp.expm1(log_ratio := -metrics["old_approx_kl"])
        clipped = abs(ratio_change) > self.args.clip_coef
        return state, metrics | dict(approx_kl=ratio_change - log_ratio, clipfrac=clipped)


# --- PPO
class PPO(Learner):
    """The learner, with what acting in envs on the host and learning from their rollouts take."""

    acting_for: State | None = None

    def act(self, obs: np.ndarray) -> np.ndarray:
        if self.acting_for is not self.state:  # a copy acts beside the envs, so that a step makes no trip to the GPU
            self.acting_for, self.host_actor = self.state, jax.device_put(self.state.actor, jax.devices("cpu")[0])
        return to_host(self.actor(self.host_actor, obs))

    def deviation(self) -> np.ndarray:
        return np.exp(to_host(self.state.actor["log_std"]))

    def make_batch(self, rollout: Rollout, reward: np.ndarray) -> Batch:
        """Values and log-probabilities come here, in one pass, which leaves only the mean to each env step."""
        value, next_value = (to_host(self.critic(self.state.critic, x)) for x in (rollout.obs, rollout.next_obs))
        advantage = estimate_advantages(rollout, reward, value, next_value, self.args)
        log_prob = to_host(self.log_prob(self.state.actor, rollout.obs, rollout.action)[0])
        columns = rollout.obs, rollout.action, log_prob, value, advantage
        return Batch(*(jnp.array(x.reshape(-1, *x.shape[2:])) for x in columns))

    def learn(self, update: Any, batch: Batch, learning_rate: float, rng: np.random.Generator) -> dict[str, Any]:
        """Run `update` on reshuffled minibatches, once per epoch."""
        for _ in range(self.args.update_epochs):
            index = shuffle(len(batch.obs), self.args.num_minibatches, rng)
            self.state, metrics = update(self.state, take(batch, index), learning_rate)
            if self.args.target_kl is not None and metrics["approx_kl"].mean() > self.args.target_kl:
                break
        explained = 1 - batch.advantage.var() / ((batch.value + batch.advantage).var() + 1e-12)
        return metrics | {"explained_variance": explained, "charts/learning_rate": learning_rate}


@jax.jit
def take(batch: Batch, index: Array) -> Batch:
    return Batch(*(x[index] for x in batch))


def train(args: Args) -> dict[str, Any]:
    """Train, and return a summary with the final `eval_return` and the `run_dir`."""
    with Run(args) as run:
        batch_size, budget = args.num_steps * args.num_envs, args.total_timesteps - args.obs_norm_warmup
        require(budget >= batch_size, f"a rollout takes {batch_size} steps: raise --total-timesteps or cut --num-steps")
        require(batch_size >= 2 * args.num_minibatches, "a minibatch needs two steps or more: lower --num-minibatches")
        require(args.target_kl is None or args.target_kl > 0, "--target-kl must be above 0")
        envs, rng, device = run.envs, run.rng, set_up_device(args)
        rollout = Rollout(args, envs.obs_size, envs.action_size)
        agent = PPO(args, envs.obs_size, envs.low, envs.high, device)
        update = jax.jit(agent.update)
        normalizer = Normalizer(args, envs.obs_size)

        for step in run.steps(agent=agent, normalizer=normalizer, rollout=rollout):
            normalizer.update_obs(envs.obs)
            if step < args.obs_norm_warmup:
                envs.step(to_env(rng.uniform(-1, 1, (args.num_envs, envs.action_size)), agent.bounds))
                continue
            if rollout.size == 0:
                rollout.noise = agent.deviation() * rng.standard_normal(rollout.noise.shape, np.float32)
            obs = standardize(envs.obs, stats := normalizer.obs_stats())
            action = agent.act(obs) + rollout.noise[rollout.size]
            transition = envs.step(to_env(action, agent.bounds))  # the env gets it clipped, the update unclipped
            rollout.add(obs, action, standardize(transition.next_obs, stats), transition)

            if rollout.size == args.num_steps:
                rollout.size = 0
                normalizer.update_returns(rollout.reward, rollout.episode_step)
                batch = agent.make_batch(rollout, standardize(rollout.reward, normalizer.reward_stats()))
                progress = (step - args.obs_norm_warmup) // batch_size / (budget // batch_size)
                learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
                run.log_losses(agent.learn(update, batch, learning_rate, rng))
        return run.finish()


# ======================================================================================================================
# The algorithm ends here. The rest is plumbing: the device, flags, envs, logs and files.
# ======================================================================================================================

SCRIPT = {"name": "ppo_continuous_action_jax", "framework": "jax", "activation": "tanh", "squash": "clip"}


# --- Device (shared from td3_continuous_action_jax.py)
def forward(network: nn.Module, params: Any, *inputs: Any) -> Any:
    return network.apply({"params": params}, *inputs)


def descend(optimizer: optax.GradientTransformation, params: Any, optimizer_state: Any, grads: Any) -> tuple[Any, Any]:
    """The parameters and the optimizer's state after one gradient step."""
    changes, optimizer_state = optimizer.update(grads, optimizer_state, params)
    return optax.apply_updates(params, changes), optimizer_state


def repeat(step: Callable[..., Any], state: Any, inputs: Any) -> tuple[Any, Any]:
    """A compiled `for x in inputs: state, metrics = step(state, x)`."""
    state, metrics = jax.lax.scan(step, state, inputs, unroll=2)
    return state, jax.tree.map(lambda x: x[-1], metrics)


def set_up_device(args: Args) -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several runs can share a GPU
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each action is needed at once, so a queue only delays
    jax.config.update("jax_default_matmul_precision", "highest")  # on a GPU the default is TF32, not float32
    jax.config.update("jax_default_device", device := jax.local_devices(backend=None if args.cuda else "cpu")[0])
    return device


def free_memory(device: Any) -> int:
    return psutil.virtual_memory().available if device.platform == "cpu" else device.memory_stats()["bytes_limit"]


def to_device(tree: Any, device: Any) -> Any:
    return jax.device_put(jax.tree.map(np.array, tree), device)  # copies: no two donated leaves may share memory


def to_host(array: Any) -> np.ndarray:
    return np.asarray(array)


def agent_arrays(agent: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(agent.state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): to_host(leaf) for path, leaf in leaves}


def load_agent(agent: Any, arrays: dict[str, np.ndarray]) -> None:
    state = jax.tree.unflatten(jax.tree.structure(agent.state), [arrays[name] for name in agent_arrays(agent)])
    agent.state = to_device(state, jax.tree.map(lambda leaf: leaf.sharding, agent.state))


def actor_arrays(agent: Any) -> tuple[list[Any], dict[str, np.ndarray]]:
    """The actor's (weight, bias) pairs in order, and its other arrays by name."""
    params = {name: to_host(array) for name, array in flatten_dict(agent.state.actor, sep=".").items()}
    names = itertools.takewhile(lambda name: f"{name}.bias" in params, map("Dense_{}".format, itertools.count()))
    others = {name: array for name, array in params.items() if "." not in name}
    return [(params[f"{name}.kernel"].T, params[f"{name}.bias"]) for name in names], others | agent.bounds


# --- Errors and flags (shared from td3_continuous_action.py)
class RunError(Exception):
    """A fault that the user can mend. The command line shows it as one line, without a traceback."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


def require_memory(needed: int, free: int, flag: str) -> None:
    require(needed <= free, f"storage needs {needed / 1e9:,.1f} GB but {free / 1e9:,.1f} GB is free: lower {flag}")


def require_finite(step: int, values: dict[str, Any], remedy: str = "normalize, or lower the learning rate") -> None:
    for name, value in values.items():
        if np.count_nonzero(finite := np.isfinite(value)) < finite.size:
            raise RunError(f"step {step}: {name} is not finite: {remedy}")


@contextmanager
def explained(message: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise RunError(f"{message} ({error})") from None


def whole_number(words: list[str]) -> float:
    return int(number) if (number := float(words[0])).is_integer() else number


FlagParser = tyro.constructors.PrimitiveConstructorSpec
WHOLE = FlagParser(1, "INT", whole_number, lambda x: True, lambda x: [str(x)])  # takes 1e6 too
JSON = FlagParser(1, "JSON", lambda words: json.loads(words[0]), lambda x: True, lambda x: [json.dumps(x)])
Count = Annotated[int, WHOLE, "a whole number from 0 to 4e12", lambda x: isinstance(x, int) and 0 <= x <= 4e12]
Size = Annotated[int, WHOLE, "a whole number from 1 to 4e12", lambda x: isinstance(x, int) and 1 <= x <= 4e12]
Fraction = Annotated[float, "between 0 and 1", lambda x: 0 <= x <= 1]
Positive = Annotated[float, "finite and above 0", lambda x: 0 < x < np.inf]
NonNegative = Annotated[float, "finite and 0 or more", lambda x: 0 <= x < np.inf]
Json = Annotated[dict[str, Any], JSON, "a JSON object", lambda x: isinstance(x, dict)]
FORMAT_VERSION = 1
FREE_ON_RESUME = "total_timesteps|resume|cuda.*|async_envs|track|wandb_.*|capture_video|eval_.*|checkpoint_frequency"


def check_args(args: Args) -> None:
    for name, hint in get_type_hints(Args, include_extras=True).items():
        if hasattr(hint, "__metadata__"):
            (*_, rule, holds), value = hint.__metadata__, getattr(args, name)
            require(holds(value), f"--{name.replace('_', '-')} must be {rule}, not {value}")
    require(min(args.hidden_sizes, default=0) >= 1, "--hidden-sizes needs one or more widths, each 1 or more")
    require(args.seed < 2**31, "--seed must be below 2147483648")
    require(args.normalize_obs or not args.obs_norm_warmup, "--obs-norm-warmup needs --normalize-obs")
    require(args.obs_norm_warmup or not args.freeze_obs_norm, "--freeze-obs-norm needs --obs-norm-warmup N")
    require(args.save_model or not args.checkpoint_frequency, "--checkpoint-frequency needs --save-model")


def read_config(folder: str) -> tuple[dict[str, Any], Args]:
    with explained(f"--resume needs a run folder with an intact config.json, not {folder}", Exception):
        config = json.loads(Path(folder, "config.json").read_bytes())
        script, newer, flags = config["script"]["name"], config["format_version"] > FORMAT_VERSION, config["args"]
    require(not newer, f"{folder} was written by a newer version of this script: upgrade to resume it")
    require(script == SCRIPT["name"], f"{folder} was written by {script}.py: resume it with that script")
    flags["hidden_sizes"] = tuple(flags["hidden_sizes"])
    return config, Args(**{name: flags[name] for name in asdict(Args()) if name in flags})


# --- Command line with a preset (shared from td3_continuous_action.py)
@dataclass
class Flags(Args):
    preset: Literal["fast"] | None = None  # other defaults, tuned to reach a good score sooner; given flags still win


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line's flags. Those not given are the preset's, or else with --resume the saved run's."""
    given = tyro.cli(Flags, args=argv, description=Args.__doc__)
    defaults = asdict(Args() if given.resume is None else read_config(given.resume)[1])
    if given.preset:  # a resumed run keeps its budget and its name
        kept = {} if given.resume is None else {name: defaults[name] for name in ("total_timesteps", "exp_name")}
        defaults |= FAST | {"exp_name": f"{Args.exp_name}_fast"} | kept
    flags = asdict(tyro.cli(Flags, args=argv, default=Flags(**defaults)))
    return Args(**{name: flags[name] for name in defaults})


# --- Envs (shared from td3_continuous_action.py)
class Transition(NamedTuple):
    obs: np.ndarray
    next_obs: np.ndarray  # at an episode's end its true last observation, not the next episode's first
    reward: np.ndarray
    terminated: np.ndarray
    episode_step: np.ndarray  # steps that the episode had taken before this one


class FlatEnv(gym.wrappers.FlattenObservation):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.already_flat = self.observation_space == env.observation_space
        # Importing dm_control makes deprecation warnings repeat, and it sets one off itself at every step.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="dm_control")

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        obs = obs if self.already_flat else self.func(obs)
        return obs, np.asarray(reward).item(), terminated, truncated, {}  # batching the info is slow


class SyncEnvs(gym.vector.SyncVectorEnv):
    envs: Any

    def step(self, actions: Any) -> Any:  # the stock version, which handles any space, takes half a MuJoCo step
        obs, reward, terminated, truncated, _ = zip(*map(FlatEnv.step, self.envs, actions, strict=True), strict=True)
        return np.array(obs), np.array(reward, float), np.array(terminated, bool), np.array(truncated, bool), {}


def make_env(args: Args, **overrides: Any) -> Any:
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return gym.make(args.env_id, **args.env_kwargs | overrides)
    except Exception as error:
        origin = traceback.extract_tb((error.__context__ or error).__traceback__)[-1].filename
        if not re.search(r"[\\/]gymnasium[\\/]|importlib", origin):
            raise  # a bug in the env itself, whose author needs the traceback
        raise RunError(f"cannot make {args.env_id}: check --env-id and --env-kwargs ({error})") from None


def describe_obs(space: Any, path: tuple[Any, ...] = ()) -> list[dict[str, Any]]:
    """The parts of an observation in the order that they are flattened, for the policy file."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return [leaf for key, part in parts for leaf in describe_obs(part, (*path, key))]
    require(space.shape is not None, f"the observation space {space} is not numeric: wrap the env to make it a Box")
    leaf = {"path": list(path), "shape": list(space.shape)}
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        leaf |= {"one_hot": np.ravel(sizes).tolist(), "start": np.ravel(space.start).tolist()}
    return [leaf]


class Envs:
    """The envs as one batch, with flat float32 observations. Each episode has a seed, so that it can be replayed."""

    def __init__(self, args: Args, rng: np.random.Generator, cleanup: ExitStack) -> None:
        env = cleanup.enter_context(make_env(args, **{"render_mode": "rgb_array"} if args.capture_video else {}))
        self.rng, self.box = rng, (box := env.action_space)
        continuous = isinstance(box, gym.spaces.Box) and np.issubdtype(box.dtype, np.floating)
        require(continuous, f"{args.env_id} has the action space {box}: choose an env with a Box of floats")
        self.low, self.high = box.low.ravel().astype(float), box.high.ravel().astype(float)
        unbounded = np.flatnonzero(np.maximum(-self.low, self.high) >= 1e38).tolist()
        require(not unbounded, f"action dimensions {unbounded} of {args.env_id} are unbounded: give them real limits")
        actions = {"shape": list(box.shape), "dtype": str(box.dtype), "low": [*self.low], "high": [*self.high]}
        self.spaces = {"observation": describe_obs(env.observation_space), "action": actions}
        self.obs_size, self.action_size = gym.spaces.flatdim(env.observation_space), len(self.low)
        self.eval_env: Any = FlatEnv(env)
        with suppress(AttributeError, KeyError):  # MuJoCo's default camera stands still while the robot runs off
            if (renderer := env.unwrapped.mujoco_renderer).camera_id == -1 and "camera" not in str(args.env_kwargs):
                renderer.camera_id = renderer.model.camera("track").id
        self.time_limit, spec, parent = env.spec.max_episode_steps or 10_000, gym.spec(env.spec.id), os.getpid()

        def make() -> gym.Env:
            for number in (signal.SIGINT, signal.SIGTERM) if os.getpid() != parent else ():
                signal.signal(number, signal.SIG_IGN)  # these reach the workers too, but the parent must save first
            return FlatEnv(gym.make(spec, **args.env_kwargs))

        # Workers are spawned, because a fork of a process with running threads can deadlock.
        kind: Any = partial(gym.vector.AsyncVectorEnv, context="spawn") if args.async_envs else SyncEnvs
        self.vector = kind([make] * args.num_envs, copy=False, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
        for worker in self.vector.processes if args.async_envs else ():
            cleanup.callback(worker.kill)  # in case one has crashed, and `close` fails
        cleanup.callback(self.vector.close, **{"timeout": 5} if args.async_envs else {})
        self.steps, self.finished, self.obs = 0, list[tuple[int, float, int]](), np.zeros(1)
        self.seeds, self.lengths, self.returns = (np.zeros(args.num_envs, dtype) for dtype in (int, int, float))
        self.history = np.zeros((min(self.time_limit, 100_000), args.num_envs, *box.shape), box.dtype)  # of actions
        self.begin_episodes(np.ones(args.num_envs, bool))

    def reset(self, mask: np.ndarray, obs: Any) -> np.ndarray:
        first, _ = self.vector.reset(seed=self.seeds.tolist(), options=None if mask.all() else {"reset_mask": mask})
        return np.where(mask[:, None], first, obs).astype(np.float32)

    def begin_episodes(self, mask: np.ndarray) -> None:
        self.seeds[mask], self.lengths[mask], self.returns[mask] = self.rng.integers(2**31, size=mask.sum()), 0, 0
        self.obs = self.reset(mask, self.obs)
        require_finite(self.steps, {"the observation after a reset": self.obs}, "fix the env")

    def fit(self, action: np.ndarray) -> np.ndarray:
        """Flat actions in the env's shape and type, held inside its bounds."""
        require_finite(self.steps, {"the action": action})
        return action.clip(self.low, self.high).astype(self.box.dtype).reshape(len(action), *self.box.shape)

    def step(self, action: np.ndarray) -> Transition:
        self.history[self.steps // len(action) % len(self.history)] = action = self.fit(action)
        next_obs, reward, terminated, truncated, _ = self.vector.step(action)
        step = Transition(self.obs, next_obs.astype(np.float32), reward, terminated, self.lengths)
        self.obs, self.lengths, self.returns = step.next_obs, self.lengths + 1, self.returns + reward
        before, self.steps = self.steps, self.steps + len(action)
        require_finite(self.steps, {"the observation": self.obs, "the reward": reward}, "fix the env")
        if np.count_nonzero(done := terminated | truncated):
            # Each env's transition has its own step number, since TensorBoard shows one point per step.
            self.finished += [(before + i + 1, self.returns[i], self.lengths[i]) for i in done.nonzero()[0].tolist()]
            self.begin_episodes(done)
        return step

    def resume(self) -> None:
        """Bring the simulators back by replaying each env's unfinished episode, timed so that all arrive together."""
        obs = self.reset(everyone := np.ones(len(self.obs), bool), self.obs)
        for left in reversed(range(min(self.lengths.max(), len(self.history)))):
            action = self.history[(self.steps // len(obs) - 1 - left) % len(self.history)]
            obs, _, terminated, truncated, _ = self.vector.step(action.copy())
            if (restart := terminated | truncated | (self.lengths == left)).any():
                obs = self.reset(restart, obs)
        if self.lengths.max() > len(self.history) or not np.array_equal(obs.astype(np.float32), self.obs):
            print("The unfinished episodes could not be replayed, so new ones start: this resume is not exact.")
            self.begin_episodes(everyone)

    def play(self, policy: Callable[[np.ndarray], np.ndarray], seed: int, video: Any) -> Iterator[float]:
        """The rewards of one evaluation episode."""
        obs, _ = self.eval_env.reset(seed=seed)
        for _ in range(self.time_limit):
            if video:
                video.append_data(self.eval_env.render())
            obs, reward, *done, _ = self.eval_env.step(self.fit(policy(obs[None].astype(np.float32)))[0])
            require_finite(self.steps, {"the evaluated observation": obs, "its reward": reward}, "fix the env")
            yield reward
            if any(done):
                break


# --- Files (shared from td3_continuous_action.py)
def write_whole(path: Path, write: Callable[[Path], Any]) -> None:
    """Replace a file in one step, so that a crash or a full disk leaves the old one as it was."""
    with explained(f"cannot write {path}: check the disk", OSError, SafetensorError), ExitStack() as cleanup:
        cleanup.callback((draft := path.with_name(".tmp-draft")).unlink, missing_ok=True)
        write(draft)
        draft.chmod(path.parent.stat().st_mode & 0o666)
        with draft.open("r+b") as file:
            os.fsync(file)
        draft.replace(path)


def write_arrays(path: Path, arrays: dict[str, np.ndarray], config: dict[str, Any]) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
    metadata = {"config": json.dumps(config), "crc32": json.dumps(checksums)}
    write_whole(path, partial(save_file, arrays, metadata=metadata))


def write_policy(path: Path, agent: Any, stats: Any, config: dict[str, Any], obs: np.ndarray) -> None:
    """Write the actor as plain layers, but only if they act as the live actor does: it may have been edited."""
    layers, arrays = actor_arrays(agent)
    noise = np.random.default_rng(0).normal(size=(64, obs.shape[1])) * np.logspace(-2, 1, 64)[:, None]
    expected = agent.act(x := np.concatenate([standardize(obs, stats), noise], dtype=np.float32))
    with suppress(ValueError):  # the layers do not even fit together
        rounding = np.zeros_like(x)  # a generous estimate of float32's error so far
        for i, (weight, bias) in enumerate(layers):
            x = x if i == 0 else np.tanh(x) if SCRIPT["activation"] == "tanh" else np.maximum(x, 0)
            rounding = np.sqrt(rounding**2 @ weight.T**2) + 3e-6 * (1 + abs(x) @ abs(weight.T))
            x = x @ weight.T + bias
            arrays |= {f"layers.{i}.weight": weight, f"layers.{i}.bias": bias}
        x, size = np.tanh(x) if SCRIPT["squash"] == "tanh" else x, expected.shape[1]
        if layers and (abs(x[:, :size] - expected) <= rounding[:, :size]).all():
            return write_arrays(path, arrays | ({} if stats is None else {"obs_stats": stats}), config)
    path.unlink(missing_ok=True)
    tqdm.write(f"No {path.name}: its format cannot describe this actor. The checkpoint has the weights.")


def plain_arrays(parts: dict[str, Any]) -> dict[str, np.ndarray]:
    """Every number and NumPy array that the parts have as attributes, so a new counter is saved without more code."""
    found = {f"{name}/{key}": value for name, part in parts.items() for key, value in vars(part).items()}
    return {name: np.asarray(value) for name, value in found.items() if type(value) in (int, float, np.ndarray)}


def write_checkpoint(path: Path, parts: dict[str, Any], config: dict[str, Any]) -> None:
    arrays = plain_arrays(parts) | {f"weights/{name}": array for name, array in agent_arrays(parts["agent"]).items()}
    require_finite(parts["envs"].steps, arrays)
    if replay := parts.get("replay"):  # in slices that are views, so that neither saving nor loading copies it whole
        rows, size = to_host(replay.rows)[: len(replay)], 2**22 // replay.rows.shape[1] + 1
        arrays |= {f"rows/{start}": rows[start : start + size] for start in range(0, len(rows), size)}
    write_arrays(path, arrays, config | {"rng": parts["envs"].rng.bit_generator.state})


def load_checkpoint(path: Path, parts: dict[str, Any], config: dict[str, Any]) -> None:
    damaged = f"{path} is missing or damaged: restore it from a copy, or start a new run"
    with explained(damaged, OSError, SafetensorError, LookupError, TypeError, ValueError):
        file = safe_open(path, "numpy", backend="pread")
        saved, checksums = (json.loads(file.metadata()[key]) for key in ("config", "crc32"))
        require(saved["run_id"] == config["run_id"], f"{path} is another run's: put back this run's checkpoint")
        require(saved["spaces"] == config["spaces"], f"the env's spaces have changed since {path}: start a new run")
        parts["envs"].rng.bit_generator.state, weights = saved["rng"], {}
        for name, checksum in checksums.items():
            array, (part, key) = file.get_tensor(name), name.split("/", 1)
            require(zlib.crc32(array.data) == checksum, damaged)
            if part == "rows":
                parts["replay"].write(int(key) + np.arange(len(array)), array)
            elif part == "weights":
                weights[key] = array
            else:
                setattr(parts[part], key, array if array.ndim else array.item())
    shapes = [{name: array.shape for name, array in each.items()} for each in (weights, agent_arrays(parts["agent"]))]
    require(shapes[0] == shapes[1], f"the networks have been edited since {path}: undo that, or start a new run")
    load_agent(parts["agent"], weights)


# --- Run (shared from td3_continuous_action.py)
class Run(ExitStack):
    """Everything around the training loop: the run folder, logs, progress, evaluation, saving and stopping."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        check_args(args)
        self.args, self.stop_signal, self.unread = args, 0, list[tuple[int, dict[str, Any]]]()
        saved, saved_args = ({"run_id": uuid.uuid4().hex}, args) if args.resume is None else read_config(args.resume)
        for name, value in asdict(saved_args).items():
            agrees = getattr(args, name) == value or re.fullmatch(FREE_ON_RESUME, name)
            require(agrees, f"--{name.replace('_', '-')} contradicts the saved run, which has {value}: leave it out")
        random.seed(args.seed)  # these two are for envs that draw from the global generators
        np.random.seed(args.seed)
        self.rng, self.last = np.random.default_rng(args.seed), SimpleNamespace(logged=0)
        with ExitStack() as cleanup:  # closes the envs at once if they fail to start
            self.envs = Envs(args, self.rng, cleanup)
            self.push(cleanup.pop_all())
        versions = {name: version(name) for name in (SCRIPT["framework"], "gymnasium", "mujoco", "numpy")}
        self.config: dict[str, Any] = dict(format_version=FORMAT_VERSION, script=SCRIPT, run_id=saved["run_id"])
        self.config |= dict(args=asdict(args), spaces=self.envs.spaces, versions=versions)

    def __exit__(self, kind: Any, *details: Any) -> Any:
        super().__exit__(kind, *details)
        if kind is RunError:
            self.check_losses()  # if one is not finite, it is the cause to report

    def start_wandb(self) -> None:
        with explained("--track needs the wandb extra, and `wandb login` or WANDB_MODE=offline", Exception):
            import wandb

            options: Any = dict(entity=self.args.wandb_entity, project=self.args.wandb_project_name, resume="allow")
            self.wandb = self.enter_context(wandb.init(id=self.config["run_id"], config=asdict(self.args), **options))
        self.wandb.define_metric("*", step_metric="global_step")

    def open_folder(self) -> None:
        name = re.sub(r"[^\w.-]+", "-", f"{self.args.env_id}__{self.args.exp_name}", flags=re.ASCII)[:200]
        with explained(f"cannot use {self.args.resume or self.args.runs_dir}, or another process is using it", OSError):
            Path(self.args.resume or self.args.runs_dir).mkdir(parents=True, exist_ok=True)
            for second in itertools.count(int(time.time())):
                self.folder = Path(self.args.resume or Path(self.args.runs_dir, f"{name}__{self.args.seed}__{second}"))
                with suppress(FileExistsError):
                    self.folder.mkdir(exist_ok=self.args.resume is not None)
                    break
            self.enter_context(FileLock(self.folder / ".lock", blocking=False))
        if self.args.resume is not None:
            load_checkpoint(self.folder / "checkpoint.safetensors", self.parts, self.config)
            early = self.args.total_timesteps + self.args.num_envs <= self.envs.steps
            require(not early, f"the run is already at step {self.envs.steps}: raise --total-timesteps")
            self.envs.resume()
            for leftover in self.folder.glob(".tmp*"):  # from a save that was killed
                leftover.unlink()
        write_whole(self.folder / "config.json", lambda path: path.write_text(json.dumps(self.config, indent=2)))

    def open_logs(self) -> None:
        path = self.folder / f"events.out.tfevents.{time.time_ns()}"
        self.events = RecordWriter(self.enter_context(path.open("wb", buffering=0)))
        self.write_event(0, file_version="brain.Event:2")
        self.write_event(self.envs.steps + 1, session_log={"status": "START"})  # drops points past the checkpoint
        text = {"dtype": "DT_STRING", "string_val": [f"```\n{json.dumps(asdict(self.args), indent=2)}\n```".encode()]}
        value = {"tag": "hyperparameters", "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self.write_event(self.envs.steps, summary={"value": [value]})
        if self.args.track:
            self.wandb.name = self.folder.resolve().name

    def write_event(self, step: int, **content: Any) -> None:
        with explained(f"cannot write to {self.folder}: check the disk", OSError):
            self.events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def log(self, step: int, values: dict[str, float]) -> None:
        self.write_event(step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})
        if self.args.track:
            self.wandb.log({tag: float(x) for tag, x in values.items()} | {"global_step": step})

    def log_losses(self, losses: dict[str, Any]) -> None:
        """Log the losses' means once in 100 steps. Only then are they read from the device."""
        self.unread.append((step := self.envs.steps, losses))
        if step // 100 > self.last.logged // 100:
            self.check_losses()
            self.last.logged, speed = step, (step - self.first_step) / (time.monotonic() - self.start)
            means = {name if "/" in name else f"losses/{name}": to_host(x).mean() for name, x in losses.items()}
            self.log(step, means | {"charts/SPS": speed})

    def check_losses(self) -> None:
        unread, self.unread = self.unread, []
        for step, losses in unread:
            require_finite(step, {name: to_host(x) for name, x in losses.items() if name.endswith("loss")})

    def steps(self, **parts: Any) -> Iterator[int]:
        """Count transitions up to --total-timesteps, doing the chores in between. `parts` make up the checkpoint."""
        args, envs = self.args, self.envs
        self.parts: dict[str, Any] = parts | {"envs": envs, "last": self.last}
        if args.capture_video:
            with explained("filming needs the video extra and, with no display, MUJOCO_GL=egl or osmesa", Exception):
                envs.eval_env.reset(seed=args.seed)
                require(version("imageio-ffmpeg") and np.ndim(envs.eval_env.render()) == 3, "the env gave no frame")
        if args.track:
            self.start_wandb()
        self.open_folder()
        self.open_logs()
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            self.callback(signal.signal, number, signal.signal(number, self.on_signal))
        self.saved_at = self.start = shown_at = time.monotonic()
        if args.resume is None:
            self.save()
        self.first_step, recent = envs.steps, deque[float](maxlen=10)
        with tqdm(total=args.total_timesteps, initial=envs.steps, unit="step", disable=None) as bar:
            while (before := envs.steps) < args.total_timesteps:
                yield before
                for step, episodic_return, length in envs.finished:
                    self.log(step, {"charts/episodic_return": episodic_return, "charts/episodic_length": length})
                    recent.append(episodic_return)
                envs.finished.clear()
                if (now := time.monotonic()) > shown_at + (10 if bar.disable else 0.2):
                    shown_at, status = now, f"return {np.mean(recent):.5g}" if recent else ""
                    bar.set_postfix_str(status, refresh=False)
                    bar.update(envs.steps - bar.n)
                    if bar.disable:  # not a terminal
                        line: Any = dict(ncols=0, unit="step", postfix=status, initial=self.first_step)
                        print(tqdm.format_meter(envs.steps, args.total_timesteps, now - self.start, **line), flush=True)
                if envs.steps < args.total_timesteps:
                    if (every := args.eval_frequency) and envs.steps // every > before // every:
                        self.evaluate()
                    due = (every := args.checkpoint_frequency) and envs.steps // every > before // every
                    if due or self.stop_signal or now > self.saved_at + 300:
                        self.save()
            bar.update(args.total_timesteps - bar.n)

    def on_signal(self, number: int, _: Any) -> None:
        self.stop_signal = number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    def policy(self, obs: np.ndarray) -> np.ndarray:
        if self.stop_signal:
            self.save()
        agent, stats = self.parts["agent"], self.parts["normalizer"].obs_stats()
        return to_env(agent.act(standardize(obs, stats)), agent.bounds)

    def evaluate(self) -> float:
        """The mean return of the noise-free policy, on the same seeds each time."""
        path, returns = self.folder / f"video-{self.envs.steps}.mp4", []
        for episode in range(self.args.eval_episodes):
            with self.film(path) if self.args.capture_video and episode == 0 else nullcontext() as video:
                returns.append(sum(self.envs.play(self.policy, self.args.seed + episode, video)))
        self.log(self.envs.steps, {"eval/episodic_return": (score := float(np.mean(returns)))})
        return score

    @contextmanager
    def film(self, path: Path) -> Iterator[Any]:
        import imageio.v2 as imageio

        fps = self.envs.eval_env.metadata.get("render_fps", 30)
        with imageio.get_writer(path.resolve(), fps=fps, macro_block_size=2) as video:
            yield video
        if self.args.track:
            import wandb

            self.wandb.log({"videos": wandb.Video(str(path), format="mp4"), "global_step": self.envs.steps})

    def save(self) -> None:
        """Write the checkpoint and the policy, and then exit if a signal has asked for that."""
        self.check_losses()  # a run that has diverged must not replace its last good checkpoint
        config, stats = self.config | {"global_step": self.envs.steps}, self.parts["normalizer"].obs_stats()
        if self.args.save_model:
            write_checkpoint(self.folder / "checkpoint.safetensors", self.parts, config)
            write_policy(self.folder / "policy.safetensors", self.parts["agent"], stats, config, self.envs.obs)
        self.saved_at = time.monotonic()
        if self.stop_signal:
            hint = f" Continue with --resume {shlex.quote(str(self.folder))}" if self.args.save_model else ""
            tqdm.write(f"Stopped at step {self.envs.steps}.{hint}")
            raise SystemExit(128 + self.stop_signal)

    def finish(self) -> dict[str, Any]:
        self.save()
        summary = {"eval_return": self.evaluate(), "global_step": self.envs.steps, "run_dir": str(self.folder)}
        write_whole(self.folder / "summary.json", lambda path: path.write_text(json.dumps(summary, indent=2)))
        print(f"Evaluation return: {summary['eval_return']:.6g} (mean of {self.args.eval_episodes} episodes)")
        print("Wrote", *sorted(self.folder.glob("[!.]*")), sep="\n  ")
        return summary


# --- Main (shared from td3_continuous_action.py)
if __name__ == "__main__":
    try:
        train(parse_args())
    except RunError as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)
