"""D4PG in JAX: Barth-Maron et al. (2018), https://arxiv.org/abs/1804.08617.

DDPG with a distributional critic, which predicts the probability of each of a fixed set of returns, the atoms. It
learns from 5-step returns that several envs collect in worker processes, optionally with prioritized replay.

    python d4pg_continuous_action_jax.py --env-id Pendulum-v1 --total-timesteps 15000 --learning-starts 1000
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.random import Generator

from cleanrl.runtime.args import Fraction, NonNegativeFloat, OffPolicyArgs, PositiveFloat, PositiveInt, ScriptInfo
from cleanrl.runtime.command_line import parse_command_line
from cleanrl.runtime.env_factory import EnvConstructor
from cleanrl.runtime.errors import RunError, exit_on_error, require
from cleanrl.runtime.jax_backend import (
    Agent,
    Batch,
    Device,
    DeviceUpdate,
    Metrics,
    Params,
    ReplayBuffer,
    ReplaySampler,
    TrainState,
    copy_to_device,
    make_dense,
    use_device,
)
from cleanrl.runtime.logger import print_message
from cleanrl.runtime.run import Callback, Run, StepHook, Summary
from cleanrl.runtime.schedule import compute_lr_fraction, count_pending_rounds
from cleanrl.runtime.state import Stateful

__all__ = ["Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="d4pg_continuous_action_jax", framework="jax", activation="relu", squash="tanh")
PRIORITY_EXPONENT = 0.6
PRIORITY_BETA_RANGE = (0.4, 1.0)  # the importance-sampling exponent at the first and the last update


@dataclass(kw_only=True)
class Args(OffPolicyArgs):
    """Train D4PG on a Gymnasium env with a bounded Box of actions."""

    exp_name: str = Path(__file__).stem  # names the run directory, and groups runs in plots
    num_envs: PositiveInt = 4  # envs stepped together
    async_envs: bool = True  # step the envs in a pool of worker processes
    n_step: PositiveInt = 5  # rewards to sum before bootstrapping
    learning_rate: PositiveFloat = 3e-4  # Adam's learning rate
    tau: Fraction = 0.005  # Polyak averaging coefficient of the target networks
    layer_norm: bool = False  # apply layer normalization in the hidden layers of the critic
    exploration_noise: NonNegativeFloat = 0.1  # standard deviation of the action noise, in half action ranges
    num_atoms: PositiveInt = 51  # size of the critic's support
    v_min: float | None = None  # the lowest atom, in raw reward; by default the lowest return that replay implies
    v_max: float | None = None  # the highest atom, likewise
    prioritized: bool = False  # replay transitions with a high critic loss more often

    def validate(self) -> None:
        super().validate()
        require(self.num_atoms >= 2, "--num-atoms must be 2 or more")
        limits = [limit for limit in (self.v_min, self.v_max) if limit is not None]
        require(self.gamma < 1 or len(limits) == 2, "--gamma 1 needs --v-min and --v-max")
        require(np.isfinite(limits).all() and np.all(np.diff(limits) > 0), "--v-min must be finite and below --v-max")


# --- Layers (shared from td3_continuous_action_jax.py)
def apply_mlp(x: Array, hidden_sizes: tuple[int, ...], output_size: int, layer_norm: bool = False) -> Array:
    for hidden_size in hidden_sizes:
        x = make_dense(x.shape[-1], hidden_size)(x)  # an nn.Dense with PyTorch's initialization
        if layer_norm:
            x = nn.standardize(x, epsilon=1e-5)
        x = nn.relu(x)
    return make_dense(x.shape[-1], output_size)(x)


# --- Critic
class Critic(nn.Module):
    """The log-probability of each atom being the return, with the action in the normalized action space."""

    hidden_sizes: tuple[int, ...]
    num_atoms: int
    layer_norm: bool

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:
        x = jnp.concatenate([obs, action], -1)
        return nn.log_softmax(apply_mlp(x, self.hidden_sizes, self.num_atoms, self.layer_norm))


# --- Actor (shared from td3_continuous_action_jax.py)
class Actor(nn.Module):
    """A deterministic policy in the normalized action space, [-1, 1] in each dimension."""

    hidden_sizes: tuple[int, ...]
    action_scale: np.ndarray
    action_bias: np.ndarray

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        return nn.tanh(apply_mlp(obs, self.hidden_sizes, len(self.action_scale)))

    @nn.nowrap
    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map the normalized action space to the env's, in float64. The midpoint is added here, once."""
        return self.action_bias + self.action_scale * action


# --- Normalization (shared from td3_continuous_action.py)
def standardize[ArrayT: Any](x: ArrayT, stats: Any) -> ArrayT:
    """Apply `stats`, a (mean, standard deviation) pair or None, to an array on the host or on the device."""
    return x if stats is None else ((x - stats[0]) / stats[1]).clip(-10, 10)


class RunningMoments(Stateful):
    """A running mean and variance. Welford's update stays accurate far from zero."""

    state_names = ("count", "mean", "variance")

    def __init__(self, *shape: int) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)

    def update(self, batch: np.ndarray) -> None:
        total = self.count + len(batch)
        old_mean = self.mean if self.count else batch[0]
        delta = batch - old_mean
        self.mean = old_mean + delta.sum(0) / total
        self.variance = (self.variance * self.count + (delta * (batch - self.mean)).sum(0)) / total
        self.count = total


class Normalizer(Stateful):
    """One set of running statistics for all envs. They have no epsilon, so the env's units do not matter."""

    state_names = ("obs_moments", "return_moments", "discounted_returns")

    def __init__(self, args: Args, obs_size: int) -> None:
        self.args = args
        self.obs_moments = RunningMoments(obs_size)
        self.return_moments = RunningMoments()
        self.discounted_returns = np.zeros(args.num_envs)  # of each env's current episode

    def update_obs(self, obs: np.ndarray) -> None:
        is_frozen = self.args.freeze_obs_norm and self.obs_moments.count >= self.args.obs_norm_warmup
        if self.args.normalize_obs and not is_frozen:
            self.obs_moments.update(obs)

    def update_returns(self, rewards: np.ndarray, episode_steps: np.ndarray) -> None:
        """Add consecutive steps, of shape (steps, num_envs). An env's return restarts with each episode."""
        if self.args.normalize_reward:
            returns = np.empty(rewards.shape)
            for t, discount in enumerate(self.args.gamma * (episode_steps > 0)):
                self.discounted_returns = rewards[t] + discount * self.discounted_returns
                returns[t] = self.discounted_returns
            self.return_moments.update(returns[episode_steps >= 0])  # -1 marks a batched env's autoreset

    def get_obs_stats(self, origin: np.ndarray | float = 0.0) -> np.ndarray | None:
        """The statistics of `obs - origin`, which is how the replay buffer stores observations."""
        if not self.args.normalize_obs:
            return None
        mean = self.obs_moments.mean
        std = np.sqrt(self.obs_moments.variance)
        std[std <= 1e-14 * abs(mean)] = np.inf  # a feature that has never varied standardizes to 0
        return np.array([mean - origin, std])

    def get_reward_stats(self) -> np.ndarray | None:
        """Rewards are scaled but not shifted: a shift would change the value of ending an episode."""
        if not self.args.normalize_reward:
            return None
        return np.array([0, np.sqrt(self.return_moments.variance) or abs(self.return_moments.mean) or 1])

    def normalize_obs(self, obs: np.ndarray) -> np.ndarray:
        return standardize(obs, self.get_obs_stats()).astype(np.float32)


# --- Normalizing a batch (shared from td3_continuous_action_jax.py)
def normalize_batch(batch: Batch, obs_stats: Array | None, reward_stats: Array | None) -> Batch:
    """Transitions are stored raw and normalized when sampled, so old ones use the current statistics."""
    obs = standardize(batch.obs, obs_stats)
    next_obs = standardize(batch.next_obs, obs_stats)
    return batch._replace(obs=obs, next_obs=next_obs, reward=standardize(batch.reward, reward_stats))


# --- Prioritized replay
class Priorities(Stateful):
    """Prioritized replay (Schaul et al., 2016) on a sum tree: node i holds the sum of nodes 2i and 2i + 1."""

    state_names = ("tree", "max_priority")
    constant_names = ("depth",)

    def __init__(self, capacity: int) -> None:
        self.depth = (capacity - 1).bit_length()
        self.tree = np.zeros(2 << self.depth)
        self.max_priority = 1.0

    def update(self, indices: np.ndarray, errors: np.ndarray | None = None) -> None:
        """New transitions have no error yet, and get the maximum priority so that they are soon replayed."""
        node = indices.ravel() + (1 << self.depth)
        self.tree[node] = self.max_priority if errors is None else (errors.ravel().clip(0) + 1e-6) ** PRIORITY_EXPONENT
        self.max_priority = max(self.max_priority, float(self.tree[node].max()))
        for _ in range(self.depth):
            node >>= 1
            self.tree[node] = self.tree[2 * node] + self.tree[2 * node + 1]

    def sample(self, shape: tuple[int, int], beta: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Indices drawn in proportion to their priority, and their importance-sampling weights."""
        node = np.ones(shape, int)
        mass = rng.uniform(0, self.tree[1], shape)
        for _ in range(self.depth):
            left_mass = self.tree[2 * node]
            is_right = (mass >= left_mass) & (self.tree[2 * node + 1] > 0)  # rounding must not select an empty leaf
            node = 2 * node + is_right
            mass = mass - left_mass * is_right
        weights = self.tree[node] ** -beta
        return node - (1 << self.depth), weights / weights.max(1, keepdims=True)


# --- Return distributions
class Support(Stateful):
    """The atoms. They span every return that the stored transitions imply, so no task needs its own range.

    Repeating a transition for ever returns reward / (1 - discount). A Bellman backup never leaves the range of those.
    """

    state_names = ("low", "high", "has_warned")

    def __init__(self, args: Args) -> None:
        self.args = args
        self.low = 0.0
        self.high = 0.0
        self.has_warned = False

    def expand(self, transitions: np.ndarray) -> None:
        reward, discount = transitions[:, -2:].T
        returns = reward / np.maximum(1 - discount, 1e-6)
        self.low = min(self.low, float(returns.min()))
        self.high = max(self.high, float(returns.max()))

    def get_atoms(self, reward_stats: np.ndarray | None) -> np.ndarray:
        low = self.low if self.args.v_min is None else self.args.v_min
        high = self.high if self.args.v_max is None else self.args.v_max
        if high <= low:  # no reward has been seen in the range
            high = low + (1e-4 * abs(low) or 1e-8)
        scale = 1 if reward_stats is None else reward_stats[1]
        return np.linspace(low / scale, high / scale, self.args.num_atoms, dtype=np.float32)

    def warn_on_overflow(self, overflow: float) -> None:
        if overflow > 0.05 and not self.has_warned:
            self.has_warned = True
            remedy = "widen --v-min and --v-max, or omit them"
            print_message(f"{overflow:.0%} of the returns fall outside the atoms: {remedy}.")


def project_distribution(values: Array, probabilities: Array, atoms: Array) -> Array:
    """Split each value's probability between its two neighboring atoms. Inputs are (batch_size, num_atoms)."""
    position = ((values - atoms[0]) / (atoms[-1] - atoms[0])).clip(0, 1) * (len(atoms) - 1)
    lower_index = jnp.minimum(position.astype(int), len(atoms) - 2)
    upper_mass = probabilities * (position - lower_index)
    batch_index = jnp.arange(len(values))[:, None]
    projected = jnp.zeros(values.shape).at[batch_index, lower_index].add(probabilities - upper_mass)
    return projected.at[batch_index, lower_index + 1].add(upper_mass)


# --- D4PG
class AgentState(NamedTuple):
    actor: TrainState
    critic: TrainState
    target_actor: Params
    target_critic: Params


class D4PG(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = ("update_count", "state")

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: Device) -> None:
        super().__init__(device)
        self.args = args
        self.update_count = 0
        self.actor = Actor(args.hidden_sizes, action_scale=(high - low) / 2, action_bias=(high + low) / 2)
        self.apply_actor = jax.jit(self.actor.apply)
        critic = Critic(args.hidden_sizes, args.num_atoms, args.layer_norm)
        self.apply_critic: Callable[..., Any] = critic.apply
        obs = np.zeros(obs_size)
        key = jax.random.key(args.seed, impl="philox4x32")  # faster to compile and to run than the default
        actor_key, critic_key = jax.random.split(key)
        actor_params = self.actor.init(actor_key, obs)
        critic_params = critic.init(critic_key, obs, np.zeros(len(low)))
        state = AgentState(
            actor=TrainState.create(apply_fn=self.actor.apply, params=actor_params, tx=optax.adam(args.learning_rate)),
            critic=TrainState.create(apply_fn=critic.apply, params=critic_params, tx=optax.adam(args.learning_rate)),
            target_actor=actor_params,
            target_critic=critic_params,
        )
        self.state = copy_to_device(state, device)

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        return np.asarray(self.apply_actor(self.host_actor_params, obs))

    def compute_td_target(self, state: AgentState, batch: Batch, atoms: Array) -> tuple[Array, Array]:
        """The projected distributional Bellman target, and its probability outside the atoms before projection."""
        next_action = self.apply_actor(state.target_actor, batch.next_obs)
        probabilities = jnp.exp(self.apply_critic(state.target_critic, batch.next_obs, next_action))
        values = batch.reward[:, None] + batch.discount[:, None] * atoms  # (batch_size, num_atoms)
        is_outside = abs(values - values.clip(atoms[0], atoms[-1])) > 1e-3 * (atoms[1] - atoms[0])
        return project_distribution(values, probabilities, atoms), (probabilities * is_outside).sum(-1).mean()

    def compute_critic_loss(self, params: Params, batch: Batch, target: Array, weights: Array) -> tuple[Array, Array]:
        """The weighted cross-entropy from the target, and the critic's log-probabilities."""
        log_probs = self.apply_critic(params, batch.obs, batch.action)
        return -(weights * (target * log_probs).sum(-1)).mean(), log_probs

    def compute_actor_loss(self, actor_params: Params, critic_params: Params, obs: Array, atoms: Array) -> Array:
        """The negated mean of the critic's distribution at the actor's actions."""
        log_probs = self.apply_critic(critic_params, obs, self.apply_actor(actor_params, obs))
        return -(jnp.exp(log_probs) @ atoms).mean()

    def update_critic(self, atoms: Array, state: AgentState, inputs: tuple[Batch, Array]) -> tuple[AgentState, Metrics]:
        batch, weights = inputs
        td_target, overflow = self.compute_td_target(state, batch, atoms)
        compute_grads = jax.value_and_grad(self.compute_critic_loss, has_aux=True)
        (loss, log_probs), grads = compute_grads(state.critic.params, batch, td_target, weights)
        metrics = dict(qf1_values=jnp.exp(log_probs) @ atoms, qf1_loss=loss, overflow=overflow)
        metrics["kl"] = optax.kl_divergence(log_probs, td_target)  # (batch_size,): the new priorities
        return state._replace(critic=state.critic.apply_gradients(grads=grads)), metrics

    def update(
        self,
        state: AgentState,
        replay: ReplaySampler,
        obs_stats: Array | None,
        reward_stats: Array | None,
        indices: Array,
        weights: Array,
        atoms: Array,
    ) -> tuple[AgentState, Metrics]:
        """One round: `policy_frequency` critic updates, then one update of the actor and the target networks."""
        batches = normalize_batch(replay.gather(indices), obs_stats, reward_stats)
        state, metrics = jax.lax.scan(partial(self.update_critic, atoms), state, (batches, weights), unroll=2)

        compute_grads = jax.value_and_grad(self.compute_actor_loss)
        actor_loss, grads = compute_grads(state.actor.params, state.critic.params, batches.obs[-1], atoms)
        actor = state.actor.apply_gradients(grads=grads)

        state = state._replace(
            actor=actor,
            target_actor=optax.incremental_update(actor.params, state.target_actor, self.args.tau),
            target_critic=optax.incremental_update(state.critic.params, state.target_critic, self.args.tau),
        )
        return state, jax.tree.map(jnp.mean, metrics) | dict(actor_loss=actor_loss, kl_divergences=metrics["kl"])


# --- Training loop
def train(
    args: Args,
    step_hook: StepHook | None = None,
    *,
    env_factory: EnvConstructor | None = None,
    callback: Callback | None = None,
) -> Summary:
    """Train, and return the final `eval_return`, the `global_step` and the `run_dir`."""
    with Run(args, SCRIPT, step_hook, env_factory, callback) as run, use_device(args) as device:
        envs = run.envs
        action_shape = (args.num_envs, envs.action_size)
        agent = D4PG(args, envs.obs_size, envs.low, envs.high, device)
        normalizer = Normalizer(args, envs.obs_size)
        replay_buffer = ReplayBuffer(args, envs.obs_size, envs.action_size, device)
        support = Support(args)
        priorities = Priorities(args.buffer_size if args.prioritized else 1)
        update = DeviceUpdate(args, agent, replay_buffer)  # calls agent.update on the device
        run.restore_or_initialize(
            agent=agent, normalizer=normalizer, replay_buffer=replay_buffer, support=support, priorities=priorities
        )

        while envs.global_step < args.total_timesteps and not run.is_stopped:
            normalizer.update_obs(envs.valid_obs)
            if envs.global_step < args.random_steps:
                action = run.rng.uniform(-1, 1, action_shape)
            else:
                action = agent.select_action(normalizer.normalize_obs(envs.obs))
                action = (action + run.rng.normal(0, args.exploration_noise, action_shape)).clip(-1, 1)
            transition = envs.step(agent.scale_action(action))
            normalizer.update_returns(transition.reward[None], transition.episode_step[None])
            replay_buffer.add(transition, action)
            support.expand(replay_buffer.get_staged_step(args.n_step - 1))
            if args.prioritized:
                priorities.update(replay_buffer.latest_indices)

            for _ in range(count_pending_rounds(args, envs.global_step, agent.update_count)):
                lr_fraction = compute_lr_fraction(args, agent.update_count)
                obs_stats = normalizer.get_obs_stats(replay_buffer.obs_origin)
                reward_stats = normalizer.get_reward_stats()
                shape = (args.policy_frequency, args.batch_size)
                if args.prioritized:
                    beta = np.interp(agent.update_count, [0, args.total_updates], PRIORITY_BETA_RANGE)
                    indices, weights = priorities.sample(shape, float(beta), run.rng)
                else:
                    indices = run.rng.integers(len(replay_buffer), size=shape)
                    weights = np.ones(shape)
                atoms = support.get_atoms(reward_stats)
                metrics = update(lr_fraction, obs_stats, reward_stats, indices, weights, atoms)
                kl_divergences = metrics.pop("kl_divergences")
                run.log_metrics(metrics)
                agent.update_count += args.policy_frequency
                if args.prioritized:
                    priorities.update(indices, np.nan_to_num(np.asarray(kl_divergences)))
                if agent.update_count % 100 < args.policy_frequency:
                    support.warn_on_overflow(float(metrics["overflow"]))
            run.end_step()  # logs episodes, evaluates and saves
        return run.finish()


def parse_args(argv: list[str] | None = None) -> Args:
    return parse_command_line(Args, SCRIPT, argv)


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args())
