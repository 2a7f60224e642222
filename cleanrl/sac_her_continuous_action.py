"""SAC with hindsight experience replay, in PyTorch: Andrychowicz et al. (2017), https://arxiv.org/abs/1707.01495.

With a sparse reward, an agent that never reaches its goal learns nothing. But every episode reaches some state. HER
replays a transition as if a state that its episode reached later had been the goal, so failures teach too.

    python sac_her_continuous_action.py --env-id gymnasium_robotics:FetchReach-v4 --total-timesteps 10000
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from cleanrl.runtime.args import Fraction, NonNegativeInt, OffPolicyArgs, PositiveFloat, PositiveInt, ScriptInfo
from cleanrl.runtime.command_line import parse_command_line
from cleanrl.runtime.env_factory import EnvConstructor
from cleanrl.runtime.errors import EnvError, RunError, exit_on_error, require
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
from cleanrl.runtime.vector_envs import GymnasiumEnvs, Transition

__all__ = ["Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="sac_her_continuous_action", framework="torch", activation="relu", squash="tanh")
LOG_STD_MIN = -5
LOG_STD_MAX = 2
SCRIPT["log_std_range"] = [LOG_STD_MIN, LOG_STD_MAX]
ONGOING = 2**62  # the end of an episode that has not ended


@dataclass(kw_only=True)
class Args(OffPolicyArgs, TorchArgs):
    """Train SAC with HER on a goal-conditioned Gymnasium env."""

    env_id: str = "gymnasium_robotics:FetchReach-v4"  # an env with goals in its observation, and compute_reward
    exp_name: str = Path(__file__).stem  # names the run directory, and groups runs in plots
    relabel_probability: Fraction = 0.8  # that a sampled transition gets a future goal; 0.8 is the paper's k = 4
    gamma: Fraction = 0.95  # discount factor
    normalize_obs: bool = True  # standardize observations by their running mean and standard deviation
    learning_starts: NonNegativeInt = 1_000  # steps of uniformly random actions before the first update
    policy_lr: PositiveFloat = 1e-3  # Adam's learning rate for the actor
    q_lr: PositiveFloat = 1e-3  # Adam's learning rate for the critics and the temperature
    tau: Fraction = 0.05  # Polyak averaging coefficient of the target networks
    layer_norm: bool = False  # apply layer normalization in the hidden layers of the critics
    policy_frequency: PositiveInt = 2  # after this many critic updates, the actor gets as many
    target_network_frequency: PositiveInt = 1  # critic updates per update of the target networks
    autotune: bool = True  # tune the temperature, starting from 1
    alpha: PositiveFloat = 0.2  # the temperature with --no-autotune

    def validate(self) -> None:
        super().validate()
        require(not self.autotune or self.alpha == Args.alpha, "--alpha needs --no-autotune")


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


# --- Twin critics (shared from td3_continuous_action.py)
class TwinCritics(nn.Module):
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.networks = nn.ModuleList(Critic(args, obs_size, action_size) for _ in range(2))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.stack([critic(obs, action) for critic in self.networks])  # (2, batch_size)


# --- Squashed Gaussian actor (shared from sac_continuous_action.py)
def compute_tanh_log_det_jacobian(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), in a form that stays exact where tanh rounds to 1."""
    return 2 * (math.log(2) - x - nn.functional.softplus(-2 * x))


class Actor(nn.Module):
    """A Gaussian squashed into the normalized action space, [-1, 1] in each dimension."""

    action_scale: Tensor
    action_bias: Tensor

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        self.net = make_mlp(obs_size, args.hidden_sizes, 2 * len(low))
        self.register_buffer("action_scale", torch.tensor((high - low) / 2))
        self.register_buffer("action_bias", torch.tensor((high + low) / 2))

    def forward(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The reparameterized action for standard normal `noise`, and its log-density."""
        mean, log_std = self.net(obs).chunk(2, -1)
        log_std = (LOG_STD_MAX + LOG_STD_MIN) / 2 + (LOG_STD_MAX - LOG_STD_MIN) / 2 * log_std.tanh()
        sample = mean + log_std.exp() * noise
        gaussian_log_prob = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return sample.tanh(), (gaussian_log_prob - compute_tanh_log_det_jacobian(sample)).sum(-1)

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


# --- Hindsight
class Relabeling(NamedTuple):
    """A round's sampled transitions, each field of shape (policy_frequency, batch_size, ...)."""

    indices: Any  # into the replay buffer
    is_relabeled: Any  # 1 where the next three replace the stored values, and otherwise 0
    goal: Any
    reward: Any
    discount: Any  # an upper limit: a stored termination stays one


class Hindsight(Stateful):
    """The goal that each stored transition achieved, and where its episode ends.

    Transitions are numbered in the order of insertion, so an env's next step is `num_envs` later. A later transition
    outlives an earlier one in the ring buffer, so the future of a stored transition is always stored too.
    """

    state_names = ("count", "achieved_goals", "episode_ends", "episode_starts")
    constant_names = ("envs",)

    def __init__(self, args: Args, envs: GymnasiumEnvs) -> None:
        self.args = args
        self.envs = envs
        self.achieved_columns, self.goal_columns = envs.description.find_goal_columns()
        self.count = 0
        goal_size = self.goal_columns.stop - self.goal_columns.start
        self.achieved_goals = np.zeros((args.buffer_size, goal_size))  # after each transition
        self.episode_ends = np.zeros(args.buffer_size, np.int64)  # the number of the episode's last transition
        self.episode_starts = np.zeros(args.num_envs, np.int64)  # and of the first, in each env's current episode
        envs.evaluate_goals(self.achieved_goals[:2], self.achieved_goals[:2])  # raises without compute_reward

    def add(self, transition: Transition) -> None:
        num_envs = self.args.num_envs
        numbers = self.count + np.arange(num_envs)
        for env_index in np.flatnonzero(transition.episode_step == 0):  # the env's previous episode has ended
            episode = np.arange(self.episode_starts[env_index], numbers[env_index], num_envs)
            episode = episode[episode >= self.count - self.args.buffer_size]  # what has not been overwritten
            self.episode_ends[episode % self.args.buffer_size] = numbers[env_index] - num_envs
            self.episode_starts[env_index] = numbers[env_index]
        self.achieved_goals[numbers % self.args.buffer_size] = transition.next_obs[:, self.achieved_columns]
        self.episode_ends[numbers % self.args.buffer_size] = ONGOING
        self.count += num_envs

    def require_same_reward(self, transition: Transition) -> None:
        """Stored and relabeled rewards must be one function. A wrapper that changes rewards or goals can break that."""
        achieved_goals = transition.next_obs[:, self.achieved_columns]
        reward, _ = self.envs.evaluate_goals(achieved_goals, transition.obs[:, self.goal_columns])
        if not np.allclose(reward, transition.reward, rtol=1e-3, atol=1e-5):
            mismatch = f"step returned the rewards {transition.reward}, but compute_reward gives {reward}"
            raise EnvError(f"step {self.envs.global_step}: {mismatch}: make them agree, in each wrapper too")

    def mix_goals(self, obs: np.ndarray, rng: Generator) -> np.ndarray:
        """`obs` with goals as the updates see them, for the statistics. A fixed goal alone would have no variance."""
        is_relabeled = rng.random((len(obs), 1)) < self.args.relabel_probability
        obs = obs.copy()
        obs[:, self.goal_columns] = np.where(is_relabeled, obs[:, self.achieved_columns], obs[:, self.goal_columns])
        return obs

    def sample(self, obs_origin: np.ndarray, rng: Generator) -> Relabeling:
        """The "future" strategy: the goal is what the episode achieved at the next observation or at a later one."""
        args = self.args
        shape = (args.policy_frequency, args.batch_size)
        numbers = rng.integers(max(0, self.count - args.buffer_size), self.count, shape)
        indices = numbers % args.buffer_size
        later_steps = (np.minimum(self.episode_ends[indices], self.count - 1) - numbers) // args.num_envs
        last_offset = np.minimum(args.n_step - 1, later_steps)  # of the steps that the stored transition spans
        goal_offset = rng.integers(last_offset, later_steps + 1)
        goal = self.achieved_goals[(numbers + goal_offset * args.num_envs) % args.buffer_size]

        is_relabeled = rng.random(shape) < args.relabel_probability
        reward = np.zeros(shape)
        discount = np.ones(shape)
        for offset in range(args.n_step):
            mask = is_relabeled & (offset <= last_offset)
            if mask.any():
                achieved_goals = self.achieved_goals[(numbers[mask] + offset * args.num_envs) % args.buffer_size]
                step_reward, terminated = self.envs.evaluate_goals(achieved_goals, goal[mask])
                reward[mask] += discount[mask] * step_reward
                discount[mask] *= args.gamma * ~terminated
        return Relabeling(indices, is_relabeled, goal - obs_origin[self.goal_columns], reward, discount)


def relabel_batch(batch: Batch, relabeling: Relabeling, goal_columns: slice) -> Batch:
    """The goal changes in both observations. The action stays, since the dynamics do not depend on the goal."""
    is_relabeled = relabeling.is_relabeled > 0
    for obs in batch.obs, batch.next_obs:  # copies of the stored ones
        obs[:, goal_columns] = torch.where(is_relabeled[:, None], relabeling.goal, obs[:, goal_columns])
    reward = torch.where(is_relabeled, relabeling.reward, batch.reward)
    discount = torch.where(is_relabeled, relabeling.discount.minimum(batch.discount), batch.discount)
    return batch._replace(reward=reward, discount=discount)


# --- SAC
class SAC(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = (
        "update_count",
        "actor",
        "critics",
        "target_critics",
        "log_alpha",
        "actor_optimizer",
        "critic_optimizer",
        "alpha_optimizer",
    )
    constant_names = ("target_entropy",)
    goal_columns: slice  # of a flat observation; `train` sets it

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: torch.device) -> None:
        super().__init__(device)
        self.args = args
        self.update_count = 0
        self.actor = Actor(args, obs_size, low, high).to(device)
        self.critics = TwinCritics(args, obs_size, len(low)).to(device)
        self.target_critics = make_target(self.critics)
        self.log_alpha = nn.Parameter(torch.tensor(0.0 if args.autotune else math.log(args.alpha), device=device))
        self.target_entropy = -len(low)
        self.actor_optimizer = Adam(self.actor.parameters(), lr=args.policy_lr)  # a faster torch.optim.Adam
        self.critic_optimizer = Adam(self.critics.parameters(), lr=args.q_lr)
        self.alpha_optimizer = Adam([self.log_alpha], lr=args.q_lr)

    def select_action(self, obs: np.ndarray, noise: np.ndarray | float = 0.0) -> np.ndarray:
        action, _ = self.host_actor(torch.from_numpy(obs), torch.as_tensor(noise))
        return action.numpy()

    @torch.no_grad()
    def compute_td_target(self, batch: Batch) -> Tensor:
        """Clipped double-Q target at a sampled next action, with the entropy bonus."""
        next_action, log_prob = self.actor(batch.next_obs, torch.randn_like(batch.action))
        next_q_values = self.target_critics(batch.next_obs, next_action)  # (2, batch_size)
        # batch.discount is 0 after a termination, but not after a truncation.
        return batch.reward + batch.discount * (next_q_values.amin(0) - self.log_alpha.exp() * log_prob)

    def compute_critic_loss(self, batch: Batch, td_target: Tensor) -> tuple[Tensor, Metrics]:
        """The sum of both critics' mean squared errors."""
        q_values = self.critics(batch.obs, batch.action)  # (2, batch_size)
        losses = (q_values - td_target).square().mean(1)
        qf1_values, qf2_values = q_values.detach().mean(1)
        qf1_loss, qf2_loss = losses.detach()
        return losses.sum(), dict(qf1_values=qf1_values, qf2_values=qf2_values, qf1_loss=qf1_loss, qf2_loss=qf2_loss)

    def compute_actor_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The negated soft value of the actor's actions under the lower critic, and their entropy."""
        action, log_prob = self.actor(batch.obs, torch.randn_like(batch.action))
        q_value = self.critics(batch.obs, action).min(0).values
        entropy = -log_prob.mean()
        return -q_value.mean() - self.log_alpha.detach().exp() * entropy, entropy.detach()

    def compute_alpha_loss(self, entropy: Tensor) -> Tensor:
        """Its gradient decreases alpha while the entropy is above the target, and increases it while below."""
        return self.log_alpha.exp() * (entropy - self.target_entropy)

    def update(
        self,
        replay_buffer: ReplayBuffer,
        obs_stats: Tensor | None,
        reward_stats: Tensor | None,
        taus: Tensor,
        relabelings: Relabeling,
    ) -> Metrics:
        """One round: `policy_frequency` updates of the critics and their targets, then as many of the actor."""
        batches = []
        for relabeling in map(Relabeling, *relabelings, strict=True):
            batch = relabel_batch(replay_buffer.gather(relabeling.indices), relabeling, self.goal_columns)
            batches.append(normalize_batch(batch, obs_stats, reward_stats))

        for batch, tau in zip(batches, taus, strict=True):
            critic_loss, metrics = self.compute_critic_loss(batch, self.compute_td_target(batch))
            self.critic_optimizer.zero_grad()
            critic_loss.backward()
            self.critic_optimizer.step()
            polyak_update(self.target_critics, self.critics, tau)

        for batch in batches:
            with freeze(self.critics):
                actor_loss, entropy = self.compute_actor_loss(batch)
            self.actor_optimizer.zero_grad()
            actor_loss.backward()
            self.actor_optimizer.step()
            if self.args.autotune:
                alpha_loss = self.compute_alpha_loss(entropy)
                self.alpha_optimizer.zero_grad()
                alpha_loss.backward()
                self.alpha_optimizer.step()
                metrics["alpha_loss"] = alpha_loss
        return metrics | dict(qf_loss=critic_loss / 2, actor_loss=actor_loss, alpha=self.log_alpha.exp())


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
        hindsight = Hindsight(args, envs)
        agent.goal_columns = hindsight.goal_columns
        update = DeviceUpdate(args, agent, replay_buffer)  # calls agent.update on the device
        run.restore_or_initialize(agent=agent, normalizer=normalizer, replay_buffer=replay_buffer, hindsight=hindsight)

        while envs.global_step < args.total_timesteps and not run.is_stopped:
            normalizer.update_obs(hindsight.mix_goals(envs.obs, run.rng))
            if envs.global_step < args.random_steps:
                action = run.rng.uniform(-1, 1, action_shape)
            else:
                noise = run.rng.standard_normal(action_shape, np.float32)
                action = agent.select_action(normalizer.normalize_obs(envs.obs), noise)
            transition = envs.step(agent.scale_action(action))
            if envs.global_step <= max(args.warmup_steps, args.num_envs):
                hindsight.require_same_reward(transition)
            normalizer.update_returns(transition.reward[None], transition.episode_step[None])
            replay_buffer.add(transition, action)
            hindsight.add(transition)

            for _ in range(count_pending_rounds(args, envs.global_step, agent.update_count)):
                lr_fraction = compute_lr_fraction(args, agent.update_count)
                obs_stats = normalizer.get_obs_stats(replay_buffer.obs_origin)
                # A target update that is not due has a tau of 0, so that every round runs the same operations.
                update_numbers = agent.update_count + 1 + np.arange(args.policy_frequency)
                taus = args.tau * (update_numbers % args.target_network_frequency == 0)
                relabelings = hindsight.sample(replay_buffer.obs_origin, run.rng)
                run.log_metrics(update(lr_fraction, obs_stats, normalizer.get_reward_stats(), taus, relabelings))
                agent.update_count += args.policy_frequency
            run.end_step()  # logs episodes, evaluates and saves
        return run.finish()


def parse_args(argv: list[str] | None = None) -> Args:
    return parse_command_line(Args, SCRIPT, argv)


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args())
