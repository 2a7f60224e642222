"""DDPG in PyTorch: Lillicrap et al. (2015), https://arxiv.org/abs/1509.02971.

A critic learns the Q-function from replayed transitions, and a deterministic actor maximizes it. Such an actor does not
explore, so noise is added to its actions, or to its weights (Plappert et al., 2017, https://arxiv.org/abs/1706.01905).

    python ddpg_continuous_action.py --env-id Pendulum-v1 --total-timesteps 15000 --learning-starts 1000
"""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from cleanrl.runtime.args import (
    Fraction,
    NonNegativeFloat,
    OffPolicyArgs,
    PositiveFloat,
    ScriptInfo,
)
from cleanrl.runtime.command_line import parse_command_line
from cleanrl.runtime.env_factory import EnvConstructor
from cleanrl.runtime.errors import RunError, exit_on_error
from cleanrl.runtime.run import Callback, Run, StepHook, Summary
from cleanrl.runtime.schedule import compute_lr_fraction, count_pending_rounds
from cleanrl.runtime.state import Stateful
from cleanrl.runtime.torch_backend import (
    Agent,
    Batch,
    DeviceUpdate,
    Metrics,
    ReplayBuffer,
    TorchArgs,
    freeze,
    make_target,
    polyak_update,
    use_device,
)
from cleanrl.runtime.torch_kernels import Adam, FastSequential

__all__ = ["Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="ddpg_continuous_action", framework="torch", activation="relu", squash="tanh")


@dataclass(kw_only=True)
class Args(OffPolicyArgs, TorchArgs):
    """Train DDPG on a Gymnasium env with a bounded Box of actions."""

    exp_name: str = Path(__file__).stem  # names the run directory, and groups runs in plots
    learning_rate: PositiveFloat = 3e-4  # Adam's learning rate
    tau: Fraction = 0.005  # Polyak averaging coefficient of the target networks
    layer_norm: bool = False  # apply layer normalization in the hidden layers of the critic
    exploration_noise: NonNegativeFloat = 0.1  # standard deviation of the action noise, in half action ranges
    exploration: Literal["gaussian", "ou", "parameter"] = "gaussian"  # ou: Ornstein-Uhlenbeck; parameter: in weights


# --- Critic (shared from td3_continuous_action.py)
def make_mlp(input_size: int, hidden_sizes: tuple[int, ...], output_size: int, layer_norm: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for hidden_size in hidden_sizes:
        layers.append(nn.Linear(input_size, hidden_size))
        if layer_norm:
            layers.append(nn.LayerNorm(hidden_size, elementwise_affine=False))
        layers.append(nn.ReLU())
        input_size = hidden_size
    return FastSequential(*layers, nn.Linear(input_size, output_size))  # a faster nn.Sequential


class Critic(nn.Module):
    """Q(obs, action), with the action in the normalized action space."""

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.net = make_mlp(obs_size + action_size, args.hidden_sizes, 1, args.layer_norm)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], -1)).squeeze(-1)


# --- Actor (shared from td3_continuous_action.py)
class Actor(nn.Module):
    """A deterministic policy in the normalized action space, [-1, 1] in each dimension."""

    action_scale: Tensor
    action_bias: Tensor

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        self.net = make_mlp(obs_size, args.hidden_sizes, len(low))
        self.register_buffer("action_scale", torch.tensor((high - low) / 2))
        self.register_buffer("action_bias", torch.tensor((high + low) / 2))

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).tanh()

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map the normalized action space to the env's, in float64. The midpoint is added here, once."""
        return self.action_bias.numpy() + self.action_scale.numpy() * action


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


# --- Normalizing a batch (shared from td3_continuous_action.py)
def normalize_batch(batch: Batch, obs_stats: Tensor | None, reward_stats: Tensor | None) -> Batch:
    """Transitions are stored raw and normalized when sampled, so old ones use the current statistics."""
    obs = standardize(batch.obs, obs_stats)
    next_obs = standardize(batch.next_obs, obs_stats)
    return batch._replace(obs=obs, next_obs=next_obs, reward=standardize(batch.reward, reward_stats))


# --- DDPG
class DDPG(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = (
        "update_count",
        "actor",
        "critic",
        "target_actor",
        "target_critic",
        "actor_optimizer",
        "critic_optimizer",
        "perturbed_actors",
    )

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: torch.device) -> None:
        super().__init__(device)
        self.args = args
        self.update_count = 0
        self.actor = Actor(args, obs_size, low, high).to(device)
        self.critic = Critic(args, obs_size, len(low)).to(device)
        self.target_actor = make_target(self.actor)
        self.target_critic = make_target(self.critic)
        self.actor_optimizer = Adam(self.actor.parameters(), lr=args.learning_rate)  # a faster torch.optim.Adam
        self.critic_optimizer = Adam(self.critic.parameters(), lr=args.learning_rate)
        copy_count = args.num_envs + 1 if args.exploration == "parameter" else 0  # one per env, and a spare
        self.perturbed_actors = [copy.deepcopy(self.host_actor) for _ in range(copy_count)]

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        return self.host_actor(torch.from_numpy(obs)).numpy()

    def select_perturbed_action(self, index: int, obs: np.ndarray) -> np.ndarray:
        return self.perturbed_actors[index](torch.from_numpy(obs)).numpy()

    def perturb_actor(self, index: int, scale: float, rng: Generator) -> None:
        self.perturbed_actors[index].load_state_dict(self.host_actor.state_dict())
        for parameter in self.perturbed_actors[index].parameters():
            parameter += scale * torch.from_numpy(rng.standard_normal(parameter.shape, np.float32))

    @torch.no_grad()
    def compute_td_target(self, batch: Batch) -> Tensor:
        """The reward, plus the target critic's value of the target actor's next action."""
        next_q_value = self.target_critic(batch.next_obs, self.target_actor(batch.next_obs))
        # batch.discount is 0 after a termination, but not after a truncation.
        return batch.reward + batch.discount * next_q_value

    def compute_critic_loss(self, batch: Batch, td_target: Tensor) -> tuple[Tensor, Metrics]:
        """The critic's mean squared error."""
        q_value = self.critic(batch.obs, batch.action)
        loss = nn.functional.mse_loss(q_value, td_target)
        return loss, dict(qf1_values=q_value.detach().mean(), qf1_loss=loss)

    def compute_actor_loss(self, obs: Tensor) -> Tensor:
        """The negated value of the actor's actions."""
        return -self.critic(obs, self.actor(obs)).mean()

    def update(self, replay_buffer: ReplayBuffer, obs_stats: Tensor | None, reward_stats: Tensor | None) -> Metrics:
        """One round: `policy_frequency` critic updates, then one update of the actor and the target networks."""
        for _ in range(self.args.policy_frequency):
            batch = normalize_batch(replay_buffer.sample(self.args.batch_size), obs_stats, reward_stats)
            critic_loss, metrics = self.compute_critic_loss(batch, self.compute_td_target(batch))
            self.critic_optimizer.zero_grad()
            critic_loss.backward()
            self.critic_optimizer.step()

        with freeze(self.critic):
            actor_loss = self.compute_actor_loss(batch.obs)
        self.actor_optimizer.zero_grad()
        actor_loss.backward()
        self.actor_optimizer.step()

        polyak_update(self.target_actor, self.actor, self.args.tau)
        polyak_update(self.target_critic, self.critic, self.args.tau)
        return metrics | dict(actor_loss=actor_loss)


# --- Exploration (shared from ddpg_continuous_action.py)
class ActionNoise(Stateful):
    """Gaussian noise, or Ornstein-Uhlenbeck noise, in which each step keeps 85% of the previous step's."""

    state_names = ("noise",)

    def __init__(self, args: Args, action_size: int) -> None:
        self.args = args
        self.noise = np.zeros((args.num_envs, action_size))

    def select_action(self, agent: DDPG, obs: np.ndarray, episode_step: np.ndarray, rng: Generator) -> np.ndarray:
        ou_decay = 0.85 if self.args.exploration == "ou" else 0.0
        # Scaled so that the stationary standard deviation is exploration_noise for either kind.
        innovation = rng.normal(0, self.args.exploration_noise * np.sqrt(1 - ou_decay**2), self.noise.shape)
        self.noise = ou_decay * self.noise * (episode_step > 0)[:, None] + innovation
        return (agent.select_action(obs) + self.noise).clip(-1, 1)


class ParameterNoise(Stateful):
    """Each env follows its own perturbed copy of the actor for a whole episode."""

    state_names = ("scale", "step_count")

    def __init__(self, args: Args) -> None:
        self.args = args
        self.scale = args.exploration_noise / 10
        self.step_count = 0

    def select_action(self, agent: DDPG, obs: np.ndarray, episode_step: np.ndarray, rng: Generator) -> np.ndarray:
        # A long episode gets a new copy every 1000 steps, or it would never act on what has been learned.
        for index in np.flatnonzero((episode_step % 1000 == 0) | (self.step_count == 0)).tolist():
            agent.perturb_actor(index, self.scale, rng)
        self.step_count += 1
        return np.concatenate([agent.select_perturbed_action(index, obs[index, None]) for index in range(len(obs))])

    def adapt_scale(self, agent: DDPG, obs: np.ndarray, rng: Generator) -> None:
        """Move the scale towards one that changes actions by exploration_noise, measured on a spare copy."""
        agent.perturb_actor(-1, self.scale, rng)
        distance = np.sqrt(np.mean((agent.select_perturbed_action(-1, obs) - agent.select_action(obs)) ** 2))
        self.scale *= 1.01 if distance < self.args.exploration_noise else 1 / 1.01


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
        agent = DDPG(args, envs.obs_size, envs.low, envs.high, device)
        normalizer = Normalizer(args, envs.obs_size)
        replay_buffer = ReplayBuffer(args, envs.obs_size, envs.action_size, device)
        exploration = ParameterNoise(args) if args.exploration == "parameter" else ActionNoise(args, envs.action_size)
        update = DeviceUpdate(args, agent, replay_buffer)  # calls agent.update on the device
        run.restore_or_initialize(
            agent=agent, normalizer=normalizer, replay_buffer=replay_buffer, exploration=exploration
        )

        while envs.global_step < args.total_timesteps and not run.is_stopped:
            normalizer.update_obs(envs.valid_obs)
            if envs.global_step < args.random_steps:
                action = run.rng.uniform(-1, 1, action_shape)
            else:
                obs = normalizer.normalize_obs(envs.obs)
                action = exploration.select_action(agent, obs, envs.episode_lengths, run.rng)
            transition = envs.step(agent.scale_action(action))
            normalizer.update_returns(transition.reward[None], transition.episode_step[None])
            replay_buffer.add(transition, action)

            for _ in range(count_pending_rounds(args, envs.global_step, agent.update_count)):
                lr_fraction = compute_lr_fraction(args, agent.update_count)
                obs_stats = normalizer.get_obs_stats(replay_buffer.obs_origin)
                run.log_metrics(update(lr_fraction, obs_stats, normalizer.get_reward_stats()))
                agent.update_count += args.policy_frequency
                if isinstance(exploration, ParameterNoise) and agent.update_count % 50 < args.policy_frequency:
                    obs = normalizer.normalize_obs(replay_buffer.sample_obs(run.rng, args.batch_size))
                    exploration.adapt_scale(agent, obs, run.rng)
            run.end_step()  # logs episodes, evaluates and saves
        return run.finish()


def parse_args(argv: list[str] | None = None) -> Args:
    return parse_command_line(Args, SCRIPT, argv)


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args())
