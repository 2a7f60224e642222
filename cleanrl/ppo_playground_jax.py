"""PPO on MuJoCo Playground: Schulman et al. (2017), https://arxiv.org/abs/1707.06347.

The simulator is a JAX function too, so a rollout of thousands of envs and the update on it compile into one program.
The envs are sharded over all devices and hosts. The code is written for the whole batch, and wherever it sums over
envs, for a gradient or a statistic, the compiler sums over devices.

    python ppo_playground_jax.py --env-id CartpoleBalance
"""

import math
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
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from cleanrl.runtime.args import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt, ScriptInfo
from cleanrl.runtime.command_line import parse_command_line
from cleanrl.runtime.distributed import DistributedArgs, PlaygroundRun
from cleanrl.runtime.errors import RunError, exit_on_error, require
from cleanrl.runtime.jax_backend import Agent, Device, Metrics, Params, TrainState, copy_to_device
from cleanrl.runtime.playground import Episodes, Simulator, begin_episodes, get_obs
from cleanrl.runtime.run import StepHook, Summary
from cleanrl.runtime.state import Stateful

__all__ = ["Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="ppo_playground_jax", framework="jax", activation="tanh", squash="clip")
SCRIPT["simulator"] = "playground"


@dataclass(kw_only=True)
class Args(DistributedArgs):
    """Train PPO on a MuJoCo Playground env."""

    env_id: str = "CartpoleBalance"  # a MuJoCo Playground env; --env-kwargs overrides its config
    total_timesteps: PositiveInt = 25_000_000  # transitions to collect, over all envs; rounded up to whole rollouts
    num_envs: PositiveInt = 2048  # envs stepped together, over all devices
    gamma: Fraction = 0.997  # discount factor; these envs take up to 100 steps a second
    exp_name: str = Path(__file__).stem  # names the run directory, and groups runs in plots
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    initial_std: PositiveFloat = 1.0  # the policy's initial standard deviation, in half action ranges
    learning_rate: PositiveFloat = 1e-3  # Adam's learning rate
    anneal_lr: bool = True  # decay the learning rate linearly towards 0
    gae_lambda: Fraction = 0.99  # 0 bootstraps after one step; 1 sums rewards to the end of the episode
    num_steps: PositiveInt = 128  # steps of each env per rollout
    num_minibatches: PositiveInt = 64  # gradient steps per epoch; must divide --num-steps
    update_epochs: PositiveInt = 4  # passes over each rollout
    norm_adv: bool = True  # standardize the advantages within each minibatch
    clip_coef: PositiveFloat = 0.2  # the clipping range of the probability ratio
    clip_vloss: bool = True  # clip the change in value to the same range
    ent_coef: NonNegativeFloat = 0.0  # weight of the entropy bonus
    vf_coef: NonNegativeFloat = 0.5  # weight of the value loss
    max_grad_norm: PositiveFloat = 0.5  # limit on the global gradient norm
    target_kl: float | None = None  # skip a rollout's remaining epochs once the approximate KL exceeds this
    normalize_obs: bool = True  # standardize observations by their running mean and standard deviation
    normalize_reward: bool = True  # divide rewards by the running standard deviation of the discounted return

    @property
    def batch_size(self) -> int:
        return self.num_steps * self.num_envs

    @property
    def warmup_rollouts(self) -> int:
        return math.ceil(self.obs_norm_warmup / self.batch_size)

    def validate(self) -> None:
        super().validate()
        has_rollout = self.total_timesteps >= (self.warmup_rollouts + 1) * self.batch_size
        require(has_rollout, f"a rollout takes {self.batch_size} steps: raise --total-timesteps or lower --num-envs")
        require(self.num_steps % self.num_minibatches == 0, "--num-minibatches must divide --num-steps")
        require(self.batch_size >= 2 * self.num_minibatches, "a minibatch needs two steps: lower --num-minibatches")
        require(self.target_kl is None or self.target_kl > 0, "--target-kl must be above 0")


# --- Networks (shared from ppo_continuous_action_jax.py)
def apply_mlp(x: Array, hidden_sizes: tuple[int, ...], output_size: int, head_gain: float) -> Array:
    for hidden_size in hidden_sizes:
        x = nn.tanh(nn.Dense(hidden_size, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))(x))
    return nn.Dense(output_size, kernel_init=nn.initializers.orthogonal(head_gain))(x)


class Critic(nn.Module):
    """V(obs)."""

    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        return apply_mlp(obs, self.hidden_sizes, 1, head_gain=1).squeeze(-1)


class Actor(nn.Module):
    """A Gaussian in the normalized action space, whose bounds are -1 and 1 in each dimension."""

    hidden_sizes: tuple[int, ...]
    initial_std: float
    action_scale: np.ndarray
    action_bias: np.ndarray

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Array, Array]:
        """The mean action, which starts near the midpoint, and the log of the standard deviation."""
        log_std = self.param("log_std", nn.initializers.constant(math.log(self.initial_std)), len(self.action_scale))
        return apply_mlp(obs, self.hidden_sizes, len(self.action_scale), head_gain=0.01), log_std

    @nn.nowrap
    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map the normalized action space to the env's, in float64. The midpoint is added here, once."""
        return self.action_bias + self.action_scale * action


# --- Normalization
class Moments(NamedTuple):
    """Running statistics in float32. Kahan summation keeps them changing after billions of steps."""

    batch_count: Array  # batches have one size, and a count of samples would overflow
    values: Array  # (mean, variance)
    kahan_compensation: Array


def create_moments(*shape: int) -> Moments:
    values = jnp.stack([jnp.zeros(shape), jnp.ones(shape)])
    return Moments(jnp.int32(0), values, jnp.zeros_like(values))


def update_moments(moments: Moments, batch: Array) -> Moments:
    """Add a batch of shape (steps, envs, ...). Its variance is about the mean of all envs, on all devices."""
    weight = 1 / (moments.batch_count + 1)
    first_values = jnp.stack([batch.mean((0, 1)), jnp.zeros(batch.shape[2:])])
    old_values = jnp.where(moments.batch_count == 0, first_values, moments.values)
    delta = batch - old_values[0] - moments.kahan_compensation[0]
    mean_shift = delta.mean((0, 1))
    variance_shift = delta.var((0, 1)) + (1 - weight) * mean_shift**2 - old_values[1]
    change = weight * jnp.stack([mean_shift, variance_shift]) + moments.kahan_compensation
    values = old_values + change
    return Moments(moments.batch_count + 1, values, change - (values - old_values))


def standardize[ArrayT: Any](x: ArrayT, stats: Any) -> ArrayT:
    """Apply `stats`, a (mean, standard deviation) pair or None, to an array on the host or on the device."""
    return x if stats is None else ((x - stats[0]) / stats[1]).clip(-10, 10)


def compute_obs_stats(args: Args, moments: Moments) -> Array | None:
    mean, variance = moments.values
    std = jnp.sqrt(variance)
    # A feature that has never varied, beyond rounding, standardizes to 0.
    return jnp.stack([mean, jnp.where(std > 2e-7 * abs(mean), std, jnp.inf)]) if args.normalize_obs else None


def compute_reward_stats(args: Args, moments: Moments) -> tuple[float, Array] | None:
    """Rewards are scaled but not shifted: a shift would change the value of ending an episode."""
    mean, variance = moments.values
    std = jnp.select([variance > 0, mean != 0], [jnp.sqrt(variance), abs(mean)], 1.0)
    return (0.0, std) if args.normalize_reward else None


class Normalizer(Stateful):
    """The host's view of the observation statistics, which are part of the agent's state."""

    constant_names = ("agent", "cache")

    def __init__(self, agent: PPO) -> None:
        self.agent = agent
        self.cache: tuple[object, np.ndarray | None] = (None, None)

    def get_obs_stats(self) -> np.ndarray | None:
        moments = self.agent.state.obs_moments
        if self.cache[0] is not moments:
            self.cache = moments, jax.device_get(compute_obs_stats(self.agent.args, jax.device_get(moments)))
        return self.cache[1]

    def normalize_obs(self, obs: np.ndarray) -> np.ndarray:
        return standardize(obs.astype(np.float32), self.get_obs_stats())


# --- Rollout
class Transition(NamedTuple):
    obs: Array
    action: Array  # unclipped
    next_obs: Array  # at an episode's end, its final observation rather than the next episode's first
    reward: Array
    terminated: Array
    done: Array  # terminated or truncated
    diverged: Array  # the simulator returned a non-finite value
    episode: Episodes  # after this step, without the simulator's state


def collect_rollout(
    agent: PPO,
    simulator: Simulator,
    episodes: Episodes,
    stats: Array | None,
    params: Params,
    keys: Array,
    is_warmup: Array,
) -> tuple[Episodes, Transition]:
    """Step one device's envs. `keys` has the shape (steps, envs), so that no result depends on the sharding."""

    def step_envs(episodes: Episodes, keys: Array) -> tuple[Episodes, Transition]:
        action_keys, reset_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        obs = get_obs(episodes.state)
        mean, log_std = agent.apply_actor(params, standardize(obs, stats))
        noise = jax.vmap(partial(jax.random.normal, shape=log_std.shape))(action_keys)
        uniform_action = jax.lax.erf(noise / math.sqrt(2))
        action = jnp.where(is_warmup, uniform_action, mean + jnp.exp(log_std) * noise)
        state = jax.vmap(simulator.step)(episodes.state, agent.actor.scale_action(action.clip(-1, 1)))

        # Among thousands of envs, one can diverge. That terminates its episode, as it does in Playground.
        diverged = ~(jnp.isfinite(get_obs(state)).all(-1) & jnp.isfinite(state.reward))
        next_obs = jnp.where(diverged[:, None], obs, get_obs(state))
        reward = jnp.where(diverged, 0.0, state.reward)
        episodes = episodes._replace(
            state=state,
            length=episodes.length + 1,
            episodic_return=episodes.episodic_return + reward,
            discounted_return=reward + agent.args.gamma * episodes.discounted_return,
        )
        terminated = (state.done > 0) | diverged
        done = terminated | (episodes.length >= simulator.time_limit - episodes.skipped_steps)
        transition = Transition(obs, action, next_obs, reward, terminated, done, diverged, episodes._replace(state=()))

        def reset_done_envs() -> Episodes:
            return jax.tree.map(partial(jax.vmap(jnp.where), done), begin_episodes(simulator, reset_keys), episodes)

        return jax.lax.cond(done.any(), reset_done_envs, lambda: episodes), transition

    return jax.lax.scan(step_envs, episodes, keys)


def estimate_advantages(args: Args, rollout: Transition, reward: Array, value: Array, next_value: Array) -> Array:
    """GAE. A truncation ends the sum, as a termination does, but bootstraps from the final observation."""

    def accumulate_error(next_advantage: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, done = inputs
        advantage = td_error + args.gamma * args.gae_lambda * ~done * next_advantage
        return advantage, advantage

    td_errors = reward + args.gamma * next_value * ~rollout.terminated - value
    return jax.lax.scan(accumulate_error, jnp.zeros_like(td_errors[0]), (td_errors, rollout.done), reverse=True)[1]


def summarize_rollout(rollout: Transition) -> Metrics:
    """Sums over the episodes that ended, except the staggered first ones."""
    is_complete = rollout.terminated | (rollout.done & (rollout.episode.skipped_steps == 0))
    return dict(
        episode_count=is_complete.sum(),
        return_sum=(rollout.episode.episodic_return * is_complete).sum(),
        length_sum=(rollout.episode.length * is_complete).sum(),
        diverged_count=rollout.diverged.sum(),
    )


# --- Losses (shared from ppo_continuous_action_jax.py)
class Batch(NamedTuple):
    obs: Array
    action: Array
    log_prob: Array  # this and the value are from before the update
    value: Array
    advantage: Array


class PPOLearner(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = ("state",)

    def __init__(self, args: Args, low: np.ndarray, high: np.ndarray, device: Device) -> None:
        super().__init__(device)
        self.args = args
        self.actor = Actor(args.hidden_sizes, args.initial_std, (high - low) / 2, (high + low) / 2)
        self.critic = Critic(args.hidden_sizes)
        self.apply_actor = jax.jit(self.actor.apply)
        self.apply_critic = jax.jit(self.critic.apply)
        self.apply_mean = jax.jit(lambda params, obs: self.actor.apply(params, obs)[0])

    def create_train_state(self, obs_size: int) -> TrainState:
        obs = np.zeros(obs_size)
        actor_key, critic_key = jax.random.split(jax.random.key(self.args.seed))
        params = dict(actor=self.actor.init(actor_key, obs), critic=self.critic.init(critic_key, obs))
        adam = optax.adam(self.args.learning_rate, eps=1e-5)
        # On one flat vector, the optimizer is a few large operations instead of many small ones.
        tx = optax.flatten(optax.chain(optax.clip_by_global_norm(self.args.max_grad_norm), adam))
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    def get_actor_params(self) -> Params:
        return self.state.learner.params["actor"]

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        return np.asarray(self.apply_mean(self.host_actor_params, obs))

    def evaluate_actions(self, actor_params: Params, obs: ArrayLike, action: Array) -> tuple[Array, Array]:
        """The actions' log-densities, and the entropy, which is the same for every observation."""
        mean, log_std = self.apply_actor(actor_params, obs)
        log_normalizer = log_std.sum() + action.shape[-1] / 2 * math.log(2 * math.pi)
        z_score = (action - mean) / jnp.exp(log_std)
        return -0.5 * jnp.square(z_score).sum(-1) - log_normalizer, log_normalizer + action.shape[-1] / 2

    def compute_policy_loss(self, log_ratio: Array, advantage: Array) -> Array:
        """The negated clipped surrogate objective."""
        if self.args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
        ratio = jnp.exp(log_ratio)
        clipped_ratio = ratio.clip(1 - self.args.clip_coef, 1 + self.args.clip_coef)
        return -jnp.minimum(ratio * advantage, clipped_ratio * advantage).mean()

    def compute_value_loss(self, value: Array, old_value: Array, advantage: Array) -> Array:
        """Half the squared error from the value target, which is old_value + advantage."""
        change = value - old_value
        squared_error = jnp.square(change - advantage)
        if self.args.clip_vloss:
            clipped_change = change.clip(-self.args.clip_coef, self.args.clip_coef)
            squared_error = jnp.maximum(squared_error, jnp.square(clipped_change - advantage))
        return squared_error.mean() / 2

    def compute_loss(self, params: dict[str, Params], batch: Batch) -> tuple[Array, Metrics]:
        log_prob, entropy = self.evaluate_actions(params["actor"], batch.obs, batch.action)
        log_ratio = log_prob - batch.log_prob
        policy_loss = self.compute_policy_loss(log_ratio, batch.advantage)
        value = self.apply_critic(params["critic"], batch.obs)
        value_loss = self.compute_value_loss(value, batch.value, batch.advantage)
        loss = policy_loss + self.args.vf_coef * value_loss - self.args.ent_coef * entropy
        return loss, dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, old_approx_kl=-log_ratio)

    def run_epoch(self, learner: TrainState, minibatches: Batch) -> tuple[TrainState, Metrics]:
        """A gradient step on each minibatch. The fields have the shape (num_minibatches, minibatch_size, ...)."""

        def update_minibatch(learner: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            grads, metrics = jax.grad(self.compute_loss, has_aux=True)(learner.params, batch)
            return learner.apply_gradients(grads=grads), metrics

        learner, metrics = jax.lax.scan(update_minibatch, learner, minibatches)
        log_ratio = -metrics["old_approx_kl"]
        metrics["approx_kl"] = jnp.expm1(log_ratio) - log_ratio
        metrics["clipfrac"] = abs(jnp.expm1(log_ratio)) > self.args.clip_coef
        return learner, jax.tree.map(jnp.mean, metrics)


# --- PPO
class AgentState(NamedTuple):
    learner: TrainState
    obs_moments: Moments
    return_moments: Moments


class PPO(PPOLearner):
    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, mesh: Mesh) -> None:
        super().__init__(args, low, high, NamedSharding(mesh, P()))  # replicated on every device
        self.mesh = mesh
        state = AgentState(self.create_train_state(obs_size), create_moments(obs_size), create_moments())
        self.state = copy_to_device(state, self.device)

    def make_batch(self, state: AgentState, rollout: Transition) -> Batch:
        params = state.learner.params
        obs_stats = compute_obs_stats(self.args, state.obs_moments)

        def evaluate_step(step: Transition) -> tuple[Array, Array, Array, Array]:
            obs = standardize(step.obs, obs_stats)
            log_prob, _ = self.evaluate_actions(params["actor"], obs, step.action)
            next_value = self.apply_critic(params["critic"], standardize(step.next_obs, obs_stats))
            return obs, log_prob, self.apply_critic(params["critic"], obs), next_value

        obs, log_prob, value, next_value = jax.lax.map(evaluate_step, rollout)  # one step fits a CPU's cache
        reward = standardize(rollout.reward, compute_reward_stats(self.args, state.return_moments))
        advantage = estimate_advantages(self.args, rollout, reward, value, next_value)
        return Batch(obs, rollout.action, log_prob, value, advantage)

    def shuffle_minibatches(self, batch: Batch, key: Array) -> Batch:
        """A minibatch takes some random steps from every env, so no data moves between devices."""
        keys = jax.random.split(key, self.args.num_envs)
        indices = jax.vmap(jax.random.permutation, (0, None))(keys, jnp.arange(self.args.num_steps))
        indices = indices.reshape(self.args.num_envs, self.args.num_minibatches, -1)
        gather_steps = jax.vmap(lambda steps, index: steps[index], (1, 0), 1)  # to (minibatches, envs, steps, ...)
        return Batch(*(jax.lax.collapse(gather_steps(field, indices), 1, 3) for field in batch))

    def run_epochs(self, learner: TrainState, batch: Batch, key: Array, skip: Array) -> tuple[TrainState, Metrics]:
        def run_shuffled_epoch(learner: TrainState, key: Array) -> tuple[TrainState, Metrics]:
            return self.run_epoch(learner, self.shuffle_minibatches(batch, key))

        def run_epoch_unless_stopped(carry: tuple[TrainState, Metrics], key: Array) -> tuple[Any, None]:
            learner, metrics = carry
            should_stop = skip | (metrics["approx_kl"] > (self.args.target_kl or math.inf))
            return jax.lax.cond(should_stop, lambda: carry, lambda: run_shuffled_epoch(learner, key)), None

        metrics = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_shuffled_epoch, learner, key)[1])
        keys = jax.random.split(key, self.args.update_epochs)
        (learner, metrics), _ = jax.lax.scan(run_epoch_unless_stopped, (learner, metrics), keys)
        metrics["explained_variance"] = 1 - batch.advantage.var() / ((batch.value + batch.advantage).var() + 1e-12)
        return learner, metrics

    def run_iteration(
        self, simulator: Simulator, state: AgentState, episodes: Episodes, seed: int, lr_fraction: float, warmup: Array
    ) -> tuple[AgentState, Episodes, Metrics, Metrics]:
        """One rollout, and the update on it."""
        rollout_key, update_key = jax.random.split(jax.random.PRNGKey(seed))
        keys = jax.random.split(rollout_key, (self.args.num_steps, self.args.num_envs))
        obs_stats = compute_obs_stats(self.args, state.obs_moments)
        episodes, rollout = jax.shard_map(
            partial(collect_rollout, self, simulator),
            mesh=self.mesh,
            in_specs=(P("envs"), P(), P(), P(None, "envs"), P()),
            out_specs=(P("envs"), P(None, "envs")),
            check_vma=False,
        )(episodes, obs_stats, state.learner.params["actor"], keys, warmup)

        state = state._replace(return_moments=update_moments(state.return_moments, rollout.episode.discounted_return))
        learner = state.learner.replace(lr_fraction=jnp.float32(lr_fraction))
        learner, metrics = self.run_epochs(learner, self.make_batch(state, rollout), update_key, skip=warmup)
        # Observation statistics change only now, so that the update saw observations as the rollout did.
        should_update = warmup | (not self.args.freeze_obs_norm)
        obs_moments = jax.lax.cond(should_update, update_moments, lambda old, _: old, state.obs_moments, rollout.obs)
        return state._replace(learner=learner, obs_moments=obs_moments), episodes, metrics, summarize_rollout(rollout)


# --- Training loop
def train(args: Args, step_hook: StepHook | None = None) -> Summary:
    """Train, and return the final `eval_return`, the `global_step` and the `run_dir`."""
    with PlaygroundRun(args, SCRIPT, step_hook) as run:
        envs = run.envs
        agent = PPO(args, envs.obs_size, envs.low, envs.high, envs.mesh)
        run.restore_or_initialize(agent=agent, normalizer=Normalizer(agent))
        shardings = (agent.device, envs.sharding, agent.device, agent.device)
        run_iteration = jax.jit(partial(agent.run_iteration, envs.simulator), out_shardings=shardings)
        total_rollouts = math.ceil(args.total_timesteps / args.batch_size) - args.warmup_rollouts

        while envs.global_step < args.total_timesteps:
            rollout_index = envs.global_step // args.batch_size - args.warmup_rollouts
            is_warmup = rollout_index < 0
            lr_fraction = 1 - rollout_index / total_rollouts if args.anneal_lr else 1.0
            seed = run.rng.integers(2**31)
            agent.state, envs.episodes, metrics, summary = run_iteration(
                agent.state, envs.episodes, seed, lr_fraction, is_warmup
            )
            run.record_rollout(**jax.device_get(summary))
            if not is_warmup:
                run.log_metrics(metrics | {"charts/learning_rate": args.learning_rate * lr_fraction})
            run.end_step()  # logs episodes, evaluates and saves
        return run.finish()


def parse_args(argv: list[str] | None = None) -> Args:
    return parse_command_line(Args, SCRIPT, argv)


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args())
