"""SAC in JAX: Haarnoja et al. (2018), https://arxiv.org/abs/1812.05905.

The actor is a squashed Gaussian that maximizes the return plus its own entropy, so it explores without added noise.
The temperature alpha weights the entropy, and is tuned to hold the entropy at a target.

    python sac_continuous_action_jax.py --env-id Pendulum-v1 --total-timesteps 15000 --learning-starts 1000
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cleanrl.runtime.args import Fraction, NonNegativeInt, OffPolicyArgs, PositiveFloat, PositiveInt, ScriptInfo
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
    scan_updates,
    use_device,
)
from cleanrl.runtime.run import Callback, Run, StepHook, Summary
from cleanrl.runtime.schedule import compute_lr_fraction, count_pending_rounds
from cleanrl.runtime.state import Stateful

__all__ = ["FAST", "Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="sac_continuous_action_jax", framework="jax", activation="relu", squash="tanh")
LOG_STD_MIN = -5
LOG_STD_MAX = 2
SCRIPT["log_std_range"] = [LOG_STD_MIN, LOG_STD_MAX]


@dataclass(kw_only=True)
class Args(OffPolicyArgs):
    """Train SAC on a Gymnasium env with a bounded Box of actions."""

    exp_name: str = Path(__file__).stem  # names the run directory, and groups runs in plots
    learning_starts: NonNegativeInt = 5_000  # steps of uniformly random actions before the first update
    policy_lr: PositiveFloat = 3e-4  # Adam's learning rate for the actor
    q_lr: PositiveFloat = 1e-3  # Adam's learning rate for the critics and the temperature
    tau: Fraction = 0.005  # Polyak averaging coefficient of the target networks
    layer_norm: bool = False  # apply layer normalization in the hidden layers of the critics
    policy_frequency: PositiveInt = 2  # after this many critic updates, the actor gets as many
    target_network_frequency: PositiveInt = 1  # critic updates per update of the target networks
    autotune: bool = True  # tune the temperature, starting from 1
    alpha: PositiveFloat = 0.2  # the temperature with --no-autotune

    def validate(self) -> None:
        super().validate()
        require(not self.autotune or self.alpha == Args.alpha, "--alpha needs --no-autotune")


# --- The preset (shared from sac_continuous_action.py)
FAST: dict[str, Any] = dict(  # what --preset fast sets; from Python, Args(**FAST)
    total_timesteps=900_000,
    num_envs=16,  # one call of the actor serves sixteen steps
    hidden_sizes=(128, 128),  # with the next two, about a thirtieth of the arithmetic per step
    batch_size=128,
    updates_per_step=0.25,
    policy_lr=1e-3,  # compensates for the fewer updates
    tau=0.02,
    layer_norm=True,  # without it, this learning rate leaves half of a critic layer's units dead
    n_step=2,
    gamma=0.993,  # a lower value favors falling forward, and a higher one standing still
    anneal_lr=True,  # stabilizes the final policy
    buffer_size=200_000,  # concentrates the updates on recent data
    learning_starts=25_000,
    normalize_obs=True,
    normalize_reward=True,
)


# --- Layers (shared from td3_continuous_action_jax.py)
def apply_mlp(x: Array, hidden_sizes: tuple[int, ...], output_size: int, layer_norm: bool = False) -> Array:
    for hidden_size in hidden_sizes:
        x = make_dense(x.shape[-1], hidden_size)(x)  # an nn.Dense with PyTorch's initialization
        if layer_norm:
            x = nn.standardize(x, epsilon=1e-5)
        x = nn.relu(x)
    return make_dense(x.shape[-1], output_size)(x)


# --- Critic (shared from td3_continuous_action_jax.py)
class Critic(nn.Module):
    """Q(obs, action), with the action in the normalized action space."""

    hidden_sizes: tuple[int, ...]
    layer_norm: bool

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:
        x = jnp.concatenate([obs, action], -1)
        return apply_mlp(x, self.hidden_sizes, 1, self.layer_norm).squeeze(-1)


# --- Actor
def compute_tanh_log_det_jacobian(x: Array) -> Array:
    """log(1 - tanh(x)^2), in a form that stays exact where tanh rounds to 1."""
    return 2 * (math.log(2) - x - nn.softplus(-2 * x))


class Actor(nn.Module):
    """A Gaussian squashed into the normalized action space, [-1, 1] in each dimension."""

    hidden_sizes: tuple[int, ...]
    action_scale: np.ndarray
    action_bias: np.ndarray

    @nn.compact
    def __call__(self, obs: Array, noise: Array) -> tuple[Array, Array]:
        """The reparameterized action for standard normal `noise`, and its log-density."""
        mean, log_std = jnp.split(apply_mlp(obs, self.hidden_sizes, 2 * len(self.action_scale)), 2, -1)
        log_std = (LOG_STD_MAX + LOG_STD_MIN) / 2 + (LOG_STD_MAX - LOG_STD_MIN) / 2 * nn.tanh(log_std)
        sample = mean + jnp.exp(log_std) * noise
        gaussian_log_prob = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std
        return nn.tanh(sample), (gaussian_log_prob - compute_tanh_log_det_jacobian(sample)).sum(-1)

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


# --- SAC
class AgentState(NamedTuple):
    actor: TrainState
    critics: TrainState
    temperature: TrainState
    target_critics: list[Params]
    key: Array


def get_alpha(temperature_params: dict[str, Array]) -> Array:
    return jnp.exp(temperature_params["log_alpha"])


class SAC(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = ("update_count", "state")
    constant_names = ("target_entropy",)

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: Device) -> None:
        super().__init__(device)
        self.args = args
        self.update_count = 0
        self.actor = Actor(args.hidden_sizes, action_scale=(high - low) / 2, action_bias=(high + low) / 2)
        self.apply_actor = jax.jit(self.actor.apply)
        critic = Critic(args.hidden_sizes, args.layer_norm)
        self.apply_critic: Callable[..., Any] = critic.apply
        self.target_entropy = -len(low)
        obs = np.zeros(obs_size)
        key = jax.random.key(args.seed, impl="philox4x32")  # faster to compile and to run than the default
        actor_key, *critic_keys, update_key = jax.random.split(key, 4)
        actor_params = self.actor.init(actor_key, obs, 0.0)
        critic_params = [critic.init(critic_key, obs, np.zeros(len(low))) for critic_key in critic_keys]
        temperature_params = dict(log_alpha=np.float32(0 if args.autotune else math.log(args.alpha)))
        state = AgentState(
            actor=TrainState.create(apply_fn=self.actor.apply, params=actor_params, tx=optax.adam(args.policy_lr)),
            critics=TrainState.create(apply_fn=critic.apply, params=critic_params, tx=optax.adam(args.q_lr)),
            temperature=TrainState.create(apply_fn=get_alpha, params=temperature_params, tx=optax.adam(args.q_lr)),
            target_critics=critic_params,
            key=update_key,
        )
        self.state = copy_to_device(state, device)

    def select_action(self, obs: np.ndarray, noise: np.ndarray | float = 0.0) -> np.ndarray:
        action, _ = self.apply_actor(self.host_actor_params, obs, noise)
        return np.asarray(action)

    def compute_q_values(self, critic_params: list[Params], obs: Array, action: Array) -> Array:
        return jnp.stack([self.apply_critic(params, obs, action) for params in critic_params])  # (2, batch_size)

    def compute_td_target(self, state: AgentState, batch: Batch, noise: Array) -> Array:
        """Clipped double-Q target at a sampled next action, with the entropy bonus."""
        next_action, log_prob = self.apply_actor(state.actor.params, batch.next_obs, noise)
        next_q_values = self.compute_q_values(state.target_critics, batch.next_obs, next_action)
        # batch.discount is 0 after a termination, but not after a truncation.
        return batch.reward + batch.discount * (next_q_values.min(0) - get_alpha(state.temperature.params) * log_prob)

    def compute_critic_loss(self, critic_params: list[Params], batch: Batch, td_target: Array) -> tuple[Array, Metrics]:
        """The sum of both critics' mean squared errors."""
        q_values = self.compute_q_values(critic_params, batch.obs, batch.action)
        losses = jnp.square(q_values - td_target).mean(1)
        metrics = dict(qf1_values=q_values[0].mean(), qf2_values=q_values[1].mean())
        return losses.sum(), metrics | dict(qf1_loss=losses[0], qf2_loss=losses[1], qf_loss=losses.mean())

    def compute_actor_loss(self, params: Params, state: AgentState, obs: Array, noise: Array) -> tuple[Array, Array]:
        """The negated soft value of the actor's actions under the lower critic, and their entropy."""
        action, log_prob = self.apply_actor(params, obs, noise)
        q_value = self.compute_q_values(state.critics.params, obs, action).min(0)
        entropy = -log_prob.mean()
        return -q_value.mean() - get_alpha(state.temperature.params) * entropy, entropy

    def compute_alpha_loss(self, temperature_params: dict[str, Array], entropy: Array) -> Array:
        """Its gradient decreases alpha while the entropy is above the target, and increases it while below."""
        return get_alpha(temperature_params) * (entropy - self.target_entropy)

    def update_critics(self, state: AgentState, inputs: tuple[Batch, Array, Array]) -> tuple[AgentState, Metrics]:
        batch, noise, tau = inputs
        td_target = self.compute_td_target(state, batch, noise)
        grads, metrics = jax.grad(self.compute_critic_loss, has_aux=True)(state.critics.params, batch, td_target)
        critics = state.critics.apply_gradients(grads=grads)
        target_critics = optax.incremental_update(critics.params, state.target_critics, tau)
        return state._replace(critics=critics, target_critics=target_critics), metrics

    def update_actor(self, state: AgentState, inputs: tuple[Array, Array]) -> tuple[AgentState, Metrics]:
        obs, noise = inputs
        compute_grads = jax.value_and_grad(self.compute_actor_loss, has_aux=True)
        (actor_loss, entropy), grads = compute_grads(state.actor.params, state, obs, noise)
        state = state._replace(actor=state.actor.apply_gradients(grads=grads))
        if not self.args.autotune:
            return state, dict(actor_loss=actor_loss)
        alpha_loss, grads = jax.value_and_grad(self.compute_alpha_loss)(state.temperature.params, entropy)
        state = state._replace(temperature=state.temperature.apply_gradients(grads=grads))
        return state, dict(actor_loss=actor_loss, alpha_loss=alpha_loss)

    def update(
        self, state: AgentState, replay: ReplaySampler, obs_stats: Array | None, reward_stats: Array | None, taus: Array
    ) -> tuple[AgentState, Metrics]:
        """One round: `policy_frequency` updates of the critics and their targets, then as many of the actor."""
        key, sample_key, noise_key = jax.random.split(state.key, 3)
        batches = replay.sample(sample_key, (self.args.policy_frequency, self.args.batch_size))
        batches = normalize_batch(batches, obs_stats, reward_stats)
        critic_noise, actor_noise = jax.random.normal(noise_key, (2, *batches.action.shape))
        state = state._replace(key=key)
        state, critic_metrics = scan_updates(self.update_critics, state, (batches, critic_noise, taus))
        state, actor_metrics = scan_updates(self.update_actor, state, (batches.obs, actor_noise))
        return state, critic_metrics | actor_metrics | dict(alpha=get_alpha(state.temperature.params))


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
        agent = SAC(args, envs.obs_size, envs.low, envs.high, device)
        normalizer = Normalizer(args, envs.obs_size)
        replay_buffer = ReplayBuffer(args, envs.obs_size, envs.action_size, device)
        update = DeviceUpdate(args, agent, replay_buffer)  # calls agent.update on the device
        run.restore_or_initialize(agent=agent, normalizer=normalizer, replay_buffer=replay_buffer)

        while envs.global_step < args.total_timesteps and not run.is_stopped:
            normalizer.update_obs(envs.valid_obs)
            if envs.global_step < args.random_steps:
                action = run.rng.uniform(-1, 1, action_shape)
            else:
                noise = run.rng.standard_normal(action_shape, np.float32)
                action = agent.select_action(normalizer.normalize_obs(envs.obs), noise)
            transition = envs.step(agent.scale_action(action))
            normalizer.update_returns(transition.reward[None], transition.episode_step[None])
            replay_buffer.add(transition, action)

            for _ in range(count_pending_rounds(args, envs.global_step, agent.update_count)):
                lr_fraction = compute_lr_fraction(args, agent.update_count)
                obs_stats = normalizer.get_obs_stats(replay_buffer.obs_origin)
                # A target update that is not due has a tau of 0, so that every round runs the same operations.
                update_numbers = agent.update_count + 1 + np.arange(args.policy_frequency)
                taus = args.tau * (update_numbers % args.target_network_frequency == 0)
                run.log_metrics(update(lr_fraction, obs_stats, normalizer.get_reward_stats(), taus))
                agent.update_count += args.policy_frequency
            run.end_step()  # logs episodes, evaluates and saves
        return run.finish()


def parse_args(argv: list[str] | None = None) -> Args:
    return parse_command_line(Args, SCRIPT, argv, fast_preset=FAST)


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args())
