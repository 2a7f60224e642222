"""TD7 in JAX: Fujimoto et al. (2023), https://arxiv.org/abs/2306.02451.

TD3 with four additions: learned state and state-action embeddings, value clipping, loss-adjusted prioritized replay,
and policy checkpoints.

    python td7_continuous_action_jax.py --env-id Pendulum-v1 --total-timesteps 8000 --learning-starts 1000
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cleanrl.runtime.args import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    OffPolicyArgs,
    PositiveFloat,
    PositiveInt,
    ScriptInfo,
)
from cleanrl.runtime.command_line import parse_command_line
from cleanrl.runtime.env_factory import EnvConstructor
from cleanrl.runtime.errors import RunError, exit_on_error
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
    apply_elu,
    copy_to_device,
    get_dense_layers,
    make_dense,
    use_device,
)
from cleanrl.runtime.policy import ActorArrays
from cleanrl.runtime.replay import NewTransitions, split_one_step_obs
from cleanrl.runtime.run import Callback, Run, StepHook, Summary
from cleanrl.runtime.schedule import compute_lr_fraction, count_pending_rounds
from cleanrl.runtime.state import Stateful
from cleanrl.runtime.vector_envs import Transition

__all__ = ["FAST", "Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="td7_continuous_action_jax", framework="jax", activation="relu", squash="tanh")
MAX_SCORED_STEPS = 2000  # a longer episode is scored in parts of this length
MAX_ROUNDS_PER_ITERATION = 20  # so that a run can stop during the updates that follow an assessment
FAN_OUT = 32  # children per node of the priority tree


@dataclass(kw_only=True)
class Args(OffPolicyArgs):
    """Train TD7 on a Gymnasium env with a bounded Box of actions."""

    exp_name: str = Path(__file__).stem  # names the run directory, and groups runs in plots
    learning_rate: PositiveFloat = 3e-4  # Adam's learning rate
    policy_frequency: PositiveInt = 2  # critic updates per update of the actor
    target_network_frequency: PositiveInt = 250  # critic updates between copies to the target networks
    exploration_noise: NonNegativeFloat = 0.1  # standard deviation of the action noise, in half action ranges
    policy_noise: NonNegativeFloat = 0.2  # standard deviation of the target policy smoothing, in half action ranges
    noise_clip: NonNegativeFloat = 0.5  # limit of the target policy smoothing, in half action ranges
    priority_exponent: Fraction = 0.4  # 0 samples transitions uniformly
    policy_checkpoints: bool = True  # evaluate and save the policy whose worst training episode was the best
    assessment_episodes: PositiveInt = 20  # episodes that a policy must pass to become the checkpoint
    assessment_starts: NonNegativeInt = 750_000  # updates before which one episode is enough


# --- The preset (shared from td7_continuous_action.py)
FAST: dict[str, Any] = dict(  # what --preset fast sets; from Python, Args(**FAST)
    total_timesteps=500_000,
    num_envs=16,  # one call of the actor serves sixteen steps
    hidden_sizes=(64, 64),  # with the next two, about a hundredth of the arithmetic per step
    batch_size=128,
    updates_per_step=0.25,
    learning_rate=1e-3,  # with the next, compensates for the fewer updates
    target_network_frequency=100,
    anneal_lr=True,  # stabilizes the final policy, in place of the checkpoints
    policy_checkpoints=False,
    n_step=3,
    buffer_size=200_000,  # concentrates the updates on recent data
    learning_starts=10_000,
    normalize_obs=True,
)


# --- Networks
def apply_mlp(x: Array, hidden_sizes: tuple[int, ...], output_size: int, activation: Callable[[Array], Array]) -> Array:
    for hidden_size in hidden_sizes:
        x = activation(make_dense(x.shape[-1], hidden_size)(x))  # an nn.Dense with PyTorch's initialization
    return make_dense(x.shape[-1], output_size)(x)


def apply_avg_l1_norm(x: Array) -> Array:
    """Divides by the mean magnitude, so that an embedding can neither collapse nor grow."""
    return x / jnp.maximum(abs(x).mean(-1, keepdims=True), 1e-8)


class StateEncoder(nn.Module):
    """z_s, which like z_sa is as wide as the first hidden layer."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        return apply_avg_l1_norm(apply_mlp(obs, self.hidden_sizes, self.hidden_sizes[0], apply_elu))


class StateActionEncoder(nn.Module):
    """z_sa."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, z_s: Array, action: Array) -> Array:
        return apply_mlp(jnp.concatenate([z_s, action], -1), self.hidden_sizes, self.hidden_sizes[0], apply_elu)


class Critic(nn.Module):
    """Q(obs, action, z_s, z_sa), with the action in the normalized action space."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, obs: Array, action: Array, z_s: Array, z_sa: Array) -> Array:
        x = jnp.concatenate([obs, action], -1)
        features = apply_avg_l1_norm(make_dense(x.shape[-1], self.hidden_sizes[0])(x))
        return apply_mlp(jnp.concatenate([features, z_sa, z_s], -1), self.hidden_sizes, 1, apply_elu).squeeze(-1)


class Actor(nn.Module):
    """A deterministic policy in the normalized action space, [-1, 1] in each dimension."""

    hidden_sizes: tuple[int, ...]
    action_scale: np.ndarray
    action_bias: np.ndarray

    @nn.compact
    def __call__(self, obs: Array, z_s: Array) -> Array:
        features = apply_avg_l1_norm(make_dense(obs.shape[-1], self.hidden_sizes[0])(obs))
        x = jnp.concatenate([features, z_s], -1)
        return nn.tanh(apply_mlp(x, self.hidden_sizes, len(self.action_scale), nn.relu))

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
class Priorities(NamedTuple):
    """A sum tree on the device. `levels[0]` has the transitions' priorities, and each further level their sums."""

    levels: list[Any]
    maximum: Any  # what a new transition gets

    @classmethod
    def create(cls, capacity: int) -> Self:
        levels = []
        node_count = capacity + 1  # the last takes the padding of `new_indices`
        while node_count > 1:
            node_count = math.ceil(node_count / FAN_OUT)
            levels.append(np.zeros(node_count * FAN_OUT, np.float32))
        return cls(levels, np.float32(1))

    def update(self, indices: Array, priorities: Array) -> Self:
        """An index that appears twice gets the higher of its priorities."""
        levels = [self.levels[0].at[indices].set(0).at[indices].max(priorities)]
        for parents in self.levels[1:]:
            indices = indices // FAN_OUT
            levels.append(parents.at[indices].set(levels[-1].reshape(-1, FAN_OUT)[indices].sum(1)))
        return self._replace(levels=levels, maximum=jnp.maximum(self.maximum, priorities.max()))

    def sample(self, key: Array, batch_size: int) -> Array:
        """Indices in proportion to their priorities, by choosing a child at each level."""
        indices = jnp.zeros(batch_size, int)
        fractions = 1 - jax.random.uniform(key, (len(self.levels), batch_size, 1))  # above 0, to skip an empty child
        for level, fraction in zip(reversed(self.levels), fractions, strict=True):
            # The cumulative sums, of shape (batch_size, FAN_OUT). A matrix product is faster than cumsum.
            sums = level.reshape(-1, FAN_OUT)[indices] @ np.tri(FAN_OUT, dtype=np.float32).T
            indices = FAN_OUT * indices + (sums < fraction * sums[:, -1:]).sum(1)
        return indices


# --- TD7
class AgentState(NamedTuple):
    encoder: TrainState
    fixed_encoder: Any  # as of the last copy, for the actor and the critics
    target_encoder: Any  # as of the one before, for their targets
    actor: TrainState
    critics: TrainState
    target_actor: Params
    target_critics: list[Params]
    seen_range: Any  # of all TD targets so far
    clip_range: Any  # the same, as of the last copy
    priorities: Priorities
    key: Array


class TD7(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = ("update_count", "state", "checkpoint_actor", "has_checkpoint")

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: Device) -> None:
        super().__init__(device)
        self.args = args
        self.update_count = 0
        self.actor = Actor(args.hidden_sizes, action_scale=(high - low) / 2, action_bias=(high + low) / 2)
        self.state_encoder: Any = StateEncoder(args.hidden_sizes)
        self.state_action_encoder: Any = StateActionEncoder(args.hidden_sizes)
        self.critic: Any = Critic(args.hidden_sizes)
        self.apply_actor = jax.jit(self.apply_encoded_actor)
        obs = np.zeros(obs_size)
        action = np.zeros(len(low))
        z = np.zeros(args.hidden_sizes[0])
        key = jax.random.key(args.seed, impl="philox4x32")  # faster to compile and to run than the default
        state_key, state_action_key, actor_key, *critic_keys, update_key = jax.random.split(key, 6)
        encoder_params = {
            "state": self.state_encoder.init(state_key, obs),
            "state_action": self.state_action_encoder.init(state_action_key, z, action),
        }
        actor_params = self.actor.init(actor_key, obs, z)
        critic_params = [self.critic.init(critic_key, obs, action, z, z) for critic_key in critic_keys]
        adam = optax.flatten(optax.adam(args.learning_rate))  # on one vector, it is a few large operations
        state = AgentState(
            encoder=TrainState.create(apply_fn=None, params=encoder_params, tx=adam),
            fixed_encoder=encoder_params,
            target_encoder=encoder_params,
            actor=TrainState.create(apply_fn=None, params=actor_params, tx=adam),
            critics=TrainState.create(apply_fn=None, params=critic_params, tx=adam),
            target_actor=actor_params,
            target_critics=critic_params,
            seen_range=np.float32([1e30, -1e30]),  # empty
            clip_range=np.float32([0, 0]),
            priorities=Priorities.create(args.buffer_size),
            key=update_key,
        )
        self.state = copy_to_device(state, device)
        self.checkpoint_actor = jax.tree.map(jnp.copy, self.host_actor_params)
        self.has_checkpoint = False

    def get_actor_params(self) -> Params:
        return {"state_encoder": self.state.fixed_encoder["state"], "actor": self.state.actor.params}

    def get_evaluated_params(self) -> Any:
        return self.checkpoint_actor if self.has_checkpoint else self.host_actor_params

    def apply_encoded_actor(self, params: Any, obs: Array) -> Array:
        return self.actor.apply(params["actor"], obs, self.state_encoder.apply(params["state_encoder"], obs))

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        return np.asarray(self.apply_actor(self.get_evaluated_params(), obs))

    def select_latest_action(self, obs: np.ndarray) -> np.ndarray:
        return np.asarray(self.apply_actor(self.host_actor_params, obs))

    def save_checkpoint(self) -> None:
        self.checkpoint_actor = jax.tree.map(jnp.copy, self.host_actor_params)
        self.has_checkpoint = True

    def get_actor_arrays(self) -> ActorArrays:
        params = self.get_evaluated_params()
        layers = get_dense_layers(params["actor"])
        bounds = {"action_scale": self.actor.action_scale, "action_bias": self.actor.action_bias}
        return ActorArrays(layers[1:], bounds, features=layers[:1], encoder=get_dense_layers(params["state_encoder"]))

    def compute_q_values(
        self, critic_params: list[Params], encoder: Any, obs: Array, action: Array, z_s: Array
    ) -> Array:
        z_sa = self.state_action_encoder.apply(encoder["state_action"], z_s, action)
        return jnp.stack([self.critic.apply(params, obs, action, z_s, z_sa) for params in critic_params])

    def compute_encoder_loss(self, params: Any, batch: Batch, one_step_obs: Array) -> Array:
        """z_sa predicts the next observation's z_s, which gets no gradient."""
        next_z_s = jax.lax.stop_gradient(self.state_encoder.apply(params["state"], one_step_obs))
        z_s = self.state_encoder.apply(params["state"], batch.obs)
        return jnp.square(self.state_action_encoder.apply(params["state_action"], z_s, batch.action) - next_z_s).mean()

    def compute_td_target(self, state: AgentState, batch: Batch, noise: Array) -> Array:
        """TD3's target, with the next value clipped to the range of earlier targets. `noise` is standard normal."""
        noise = (self.args.policy_noise * noise).clip(-self.args.noise_clip, self.args.noise_clip)
        z_s = self.state_encoder.apply(state.target_encoder["state"], batch.next_obs)
        next_action = (self.actor.apply(state.target_actor, batch.next_obs, z_s) + noise).clip(-1, 1)
        next_q_values = self.compute_q_values(
            state.target_critics, state.target_encoder, batch.next_obs, next_action, z_s
        )
        return batch.reward + batch.discount * next_q_values.min(0).clip(*state.clip_range)

    def compute_critic_loss(
        self, critic_params: list[Params], state: AgentState, batch: Batch, z_s: Array, td_target: Array
    ) -> tuple[Array, tuple[Array, Metrics]]:
        """The sum of both critics' Huber losses, and the transitions' new priorities."""
        q_values = self.compute_q_values(critic_params, state.fixed_encoder, batch.obs, batch.action, z_s)
        errors = abs(q_values - td_target)  # (2, batch_size)
        losses = jnp.where(errors < 1, jnp.square(errors) / 2, errors).mean(1)
        priorities = jnp.maximum(errors.max(0), 1) ** self.args.priority_exponent
        metrics = dict(qf1_values=q_values[0].mean(), qf2_values=q_values[1].mean())
        return losses.sum(), (priorities, metrics | dict(qf1_loss=losses[0], qf2_loss=losses[1], qf_loss=losses.mean()))

    def compute_actor_loss(self, actor_params: Params, state: AgentState, obs: Array, z_s: Array) -> Array:
        """The negated value of the actor's actions, averaged over both critics."""
        action = self.actor.apply(actor_params, obs, z_s)
        return -self.compute_q_values(state.critics.params, state.fixed_encoder, obs, action, z_s).mean()

    def update(
        self,
        state: AgentState,
        replay: ReplaySampler,
        obs_stats: Array | None,
        reward_stats: Array | None,
        new_indices: Array,
    ) -> tuple[AgentState, Metrics]:
        """One round: `policy_frequency` updates of the encoder and the critics, then one of the actor."""
        args = self.args
        tree = state.priorities.update(new_indices, state.priorities.maximum * (new_indices < args.buffer_size))
        key, noise_key, *sample_keys = jax.random.split(state.key, 2 + args.policy_frequency)
        noises = jax.random.normal(noise_key, (args.policy_frequency, args.batch_size, len(self.actor.action_scale)))
        for sample_key, noise in zip(sample_keys, noises, strict=True):
            indices = tree.sample(sample_key, args.batch_size).clip(max=replay.size - 1)
            batch, one_step_obs = split_one_step_obs(args, replay.gather(indices))
            batch = normalize_batch(batch, obs_stats, reward_stats)

            compute_grads = jax.value_and_grad(self.compute_encoder_loss)
            encoder_loss, encoder_grads = compute_grads(
                state.encoder.params, batch, standardize(one_step_obs, obs_stats)
            )

            td_target = self.compute_td_target(state, batch, noise)
            z_s = self.state_encoder.apply(state.fixed_encoder["state"], batch.obs)
            compute_grads = jax.grad(self.compute_critic_loss, has_aux=True)
            critic_grads, (priorities, metrics) = compute_grads(state.critics.params, state, batch, z_s, td_target)
            tree = tree.update(indices, priorities)
            low, high = state.seen_range
            state = state._replace(
                encoder=state.encoder.apply_gradients(grads=encoder_grads),
                critics=state.critics.apply_gradients(grads=critic_grads),
                seen_range=jnp.array([jnp.minimum(low, td_target.min()), jnp.maximum(high, td_target.max())]),
            )

        actor_loss, grads = jax.value_and_grad(self.compute_actor_loss)(state.actor.params, state, batch.obs, z_s)
        state = state._replace(actor=state.actor.apply_gradients(grads=grads), priorities=tree, key=key)
        return state, metrics | dict(actor_loss=actor_loss, encoder_loss=encoder_loss)

    def update_targets(self) -> None:
        """The target encoder takes the fixed one, so that the targets keep the embeddings that they were trained on."""
        state = self.state
        sources = dict(
            target_encoder=state.fixed_encoder,
            fixed_encoder=state.encoder.params,
            target_actor=state.actor.params,
            target_critics=state.critics.params,
            clip_range=state.seen_range,
        )
        priorities = state.priorities._replace(maximum=state.priorities.levels[0].max())
        self.replace_state(state._replace(priorities=priorities, **jax.tree.map(jnp.copy, sources)))


# --- Policy checkpoints (shared from td7_continuous_action.py)
class Assessment(Stateful):
    """Holds the policy fixed for a batch of episodes, and decides whether it becomes the checkpoint."""

    state_names = (
        "returns",
        "lengths",
        "episode_count",
        "worst_return",
        "best_return",
        "recent_returns",
        "checkpoint_baseline",
        "is_long",
        "has_ended",
    )

    def __init__(self, args: Args) -> None:
        self.args = args
        self.best_return = -math.inf  # the checkpoint's worst return
        self.recent_returns = np.zeros(10)  # over all assessments
        self.checkpoint_baseline = 0.0  # their mean when the checkpoint passed
        self.is_long = False  # it takes `assessment_episodes` episodes
        self.restart(update_count=0)

    def restart(self, update_count: int) -> None:
        if not self.is_long and update_count >= self.args.assessment_starts:
            self.is_long = True
            self.best_return -= 0.1 * abs(self.best_return)  # the worst of many episodes is below a single one
        self.returns = np.zeros(self.args.num_envs)
        self.lengths = np.zeros(self.args.num_envs, int)  # of the steps in `returns`
        self.episode_count = 0
        self.worst_return = math.inf
        self.has_ended = False

    def add(self, transition: Transition, is_done: np.ndarray) -> bool:
        """Returns whether the policy now becomes the checkpoint."""
        scores = self.score_episodes(transition, is_done)
        if len(scores) == 0:
            return False
        self.episode_count += len(scores)
        self.worst_return = min(self.worst_return, float(scores.min()))
        has_failed = self.worst_return < self.best_return
        has_passed = not has_failed and self.episode_count >= (self.args.assessment_episodes if self.is_long else 1)
        # A lucky initial state can give a poor policy a return that no later one beats. The paper keeps that policy.
        is_outdated = has_failed and self.recent_returns.min() > self.checkpoint_baseline
        if has_passed or is_outdated:
            self.best_return = self.worst_return
            self.checkpoint_baseline = float(self.recent_returns.mean())
        self.has_ended = has_passed or has_failed
        return has_passed or bool(is_outdated)

    def score_episodes(self, transition: Transition, is_done: np.ndarray) -> np.ndarray:
        """The returns of the episodes that end at this step, if they began under this policy."""
        is_first = (transition.episode_step >= 0) & (transition.episode_step % MAX_SCORED_STEPS == 0)
        self.returns = self.returns * ~is_first + transition.reward
        self.lengths = self.lengths * ~is_first + 1
        is_whole_episode = is_done & (self.lengths == transition.episode_step + 1)
        scores = self.returns[is_whole_episode | (self.lengths == MAX_SCORED_STEPS)]
        if len(scores) and self.best_return == -math.inf and self.episode_count == 0:  # the run's first
            self.recent_returns[:] = scores[0]
        self.recent_returns = np.append(self.recent_returns, scores)[len(scores) :]
        return scores

    def take_rounds(self, global_step: int, agent: TD7) -> int:
        """The number of rounds to run now. They wait for the assessment's end, and the next one follows the last."""
        round_count = count_pending_rounds(self.args, global_step, agent.update_count)
        if not self.args.policy_checkpoints:
            return round_count
        if global_step >= self.args.total_timesteps and not agent.has_checkpoint:
            self.has_ended = True  # a run too short for one assessment still trains
        if not self.has_ended:
            return 0
        if round_count >= MAX_ROUNDS_PER_ITERATION:
            return MAX_ROUNDS_PER_ITERATION
        self.restart(agent.update_count + round_count * self.args.policy_frequency)
        return round_count


# --- Training loop (shared from td7_continuous_action.py)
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
        agent = TD7(args, envs.obs_size, envs.low, envs.high, device)
        normalizer = Normalizer(args, envs.obs_size)
        policy_normalizer = Normalizer(args, envs.obs_size)  # for evaluation: a checkpoint keeps its statistics
        replay_buffer = ReplayBuffer(args, envs.obs_size, envs.action_size, device, keeps_one_step_obs=True)
        new_transitions = NewTransitions(args)  # those that have no priority yet
        assessment = Assessment(args)
        update = DeviceUpdate(args, agent, replay_buffer)  # calls agent.update on the device
        run.restore_or_initialize(
            agent=agent,
            normalizer=normalizer,
            policy_normalizer=policy_normalizer,
            replay_buffer=replay_buffer,
            new_transitions=new_transitions,
            assessment=assessment,
        )

        while (envs.global_step < args.total_timesteps or assessment.has_ended) and not run.is_stopped:
            if not assessment.has_ended:  # else its updates are due, and the envs wait
                normalizer.update_obs(envs.valid_obs)
                if envs.global_step < args.random_steps:
                    action = run.rng.uniform(-1, 1, action_shape)
                else:
                    action = agent.select_latest_action(normalizer.normalize_obs(envs.obs))
                    action = (action + run.rng.normal(0, args.exploration_noise, action_shape)).clip(-1, 1)
                transition = envs.step(agent.scale_action(action))
                normalizer.update_returns(transition.reward[None], transition.episode_step[None])
                replay_buffer.add(transition, action)
                is_assessed = args.policy_checkpoints and envs.global_step > args.warmup_steps
                has_passed = is_assessed and assessment.add(transition, is_done=envs.episode_lengths <= 0)
                if has_passed:
                    agent.save_checkpoint()
                if has_passed or not agent.has_checkpoint:
                    policy_normalizer.obs_moments = copy.copy(normalizer.obs_moments)

            for _ in range(assessment.take_rounds(envs.global_step, agent)):
                if agent.update_count and agent.update_count % args.target_network_frequency < args.policy_frequency:
                    agent.update_targets()
                lr_fraction = compute_lr_fraction(args, agent.update_count)
                obs_stats = normalizer.get_obs_stats(replay_buffer.obs_origin)
                new_indices = new_transitions.take_indices(replay_buffer.insert_count)
                run.log_metrics(update(lr_fraction, obs_stats, normalizer.get_reward_stats(), new_indices))
                agent.update_count += args.policy_frequency
            run.end_step()  # logs episodes, evaluates and saves
        return run.finish()


def parse_args(argv: list[str] | None = None) -> Args:
    return parse_command_line(Args, SCRIPT, argv, fast_preset=FAST)


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args())
