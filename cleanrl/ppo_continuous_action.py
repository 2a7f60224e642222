"""PPO in PyTorch: Schulman et al. (2017), https://arxiv.org/abs/1707.06347.

A Gaussian policy collects a rollout, and then takes many gradient steps on it. The clipped surrogate objective removes
the incentive to move an action's probability far from its value when the action was taken.

    python ppo_continuous_action.py --env-id Pendulum-v1 --total-timesteps 1e5 --gamma 0.9 --learning-rate 0.001
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from cleanrl.runtime.args import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt, ScriptInfo
from cleanrl.runtime.command_line import parse_command_line
from cleanrl.runtime.env_factory import EnvConstructor
from cleanrl.runtime.errors import RunError, exit_on_error, require
from cleanrl.runtime.memory import get_available_memory, require_memory
from cleanrl.runtime.run import Callback, Run, StepHook, Summary
from cleanrl.runtime.state import Stateful
from cleanrl.runtime.torch_backend import Agent, DeviceUpdate, Metrics, TorchArgs, evaluation_mode, use_device
from cleanrl.runtime.torch_kernels import Adam, FastSequential, clip_grad_norm_
from cleanrl.runtime.vector_envs import Transition

__all__ = ["FAST", "Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="ppo_continuous_action", framework="torch", activation="tanh", squash="clip")


@dataclass(kw_only=True)
class Args(TorchArgs):
    """Train PPO on a Gymnasium env with a bounded Box of actions."""

    env_id: str = "HalfCheetah-v5"  # a Gymnasium id, module:Id-v0, module:ClassOrFactory or envpool:Task
    exp_name: str = Path(__file__).stem  # names the run directory, and groups runs in plots
    hidden_sizes: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    initial_std: PositiveFloat = 1.0  # the policy's initial standard deviation, in half action ranges
    learning_rate: PositiveFloat = 3e-4  # Adam's learning rate
    anneal_lr: bool = True  # decay the learning rate linearly towards 0
    gae_lambda: Fraction = 0.95  # 0 bootstraps after one step; 1 sums rewards to the end of the episode
    num_steps: PositiveInt = 2048  # steps of each env per rollout
    num_minibatches: PositiveInt = 32  # gradient steps per epoch
    update_epochs: PositiveInt = 10  # passes over each rollout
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

    def validate(self) -> None:
        super().validate()
        has_rollout = self.total_timesteps - self.obs_norm_warmup >= self.batch_size
        require(has_rollout, f"a rollout takes {self.batch_size} steps: raise --total-timesteps or lower --num-steps")
        require(self.batch_size >= 2 * self.num_minibatches, "a minibatch needs two steps: lower --num-minibatches")
        require(self.target_kl is None or self.target_kl > 0, "--target-kl must be above 0")


# --- The preset (shared from ppo_continuous_action.py)
FAST: dict[str, Any] = dict(  # what --preset fast sets; from Python, Args(**FAST)
    total_timesteps=1_500_000,
    num_envs=16,  # one call of the actor serves sixteen steps
    num_steps=128,
    num_minibatches=8,  # fewer gradient steps, on larger minibatches
    learning_rate=6e-4,
    initial_std=0.5,  # at 1, a third of the actions are clipped, and the first gait found is often a poor one
    clip_vloss=False,
)


# --- Networks
def make_linear(input_size: int, output_size: int, gain: float) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_mlp(input_size: int, hidden_sizes: tuple[int, ...], output_size: int, head_gain: float) -> nn.Module:
    layers: list[nn.Module] = []
    for hidden_size in hidden_sizes:
        layers += [make_linear(input_size, hidden_size, math.sqrt(2)), nn.Tanh()]
        input_size = hidden_size
    return FastSequential(*layers, make_linear(input_size, output_size, head_gain))  # a faster nn.Sequential


class Critic(nn.Module):
    """V(obs)."""

    def __init__(self, args: Args, obs_size: int) -> None:
        super().__init__()
        self.net = make_mlp(obs_size, args.hidden_sizes, 1, head_gain=1)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).squeeze(-1)


class Actor(nn.Module):
    """A Gaussian in the normalized action space, whose bounds are -1 and 1 in each dimension."""

    action_scale: Tensor
    action_bias: Tensor

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        self.net = make_mlp(obs_size, args.hidden_sizes, len(low), head_gain=0.01)  # the mean starts near the midpoint
        self.log_std = nn.Parameter(torch.full((len(low),), math.log(args.initial_std)))
        self.register_buffer("action_scale", torch.tensor((high - low) / 2))
        self.register_buffer("action_bias", torch.tensor((high + low) / 2))

    def forward(self, obs: Tensor) -> Tensor:
        """The mean action."""
        return self.net(obs)

    def evaluate_actions(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log-densities, and the entropy, which is the same for every observation."""
        log_normalizer = self.log_std.sum() + action.shape[-1] / 2 * math.log(2 * math.pi)
        z_score = (action - self(obs)) / self.log_std.exp()
        return -0.5 * z_score.square().sum(-1) - log_normalizer, log_normalizer + action.shape[-1] / 2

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


# --- Rollout (shared from ppo_continuous_action.py)
class Rollout(Stateful):
    """`num_steps` steps of every env, with normalized observations and unclipped actions."""

    state_names = ("size", "obs", "next_obs", "action", "noise", "reward", "terminated", "episode_step")

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        required_bytes = 16 * args.batch_size * (obs_size + action_size)  # including the update's copies
        require_memory(required_bytes, get_available_memory(), "--num-steps or --num-envs")
        shape = (args.num_steps, args.num_envs)
        self.size = 0
        self.obs = np.zeros((*shape, obs_size), np.float32)
        self.next_obs = np.zeros_like(self.obs)
        self.action = np.zeros((*shape, action_size), np.float32)
        self.noise = np.zeros_like(self.action)
        self.reward = np.zeros(shape)
        self.terminated = np.zeros(shape, bool)
        self.episode_step = np.zeros(shape, int)

    def add(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray, transition: Transition) -> None:
        self.obs[self.size] = obs
        self.action[self.size] = action
        self.next_obs[self.size] = next_obs
        self.reward[self.size] = transition.reward
        self.terminated[self.size] = transition.terminated
        self.episode_step[self.size] = transition.episode_step
        self.size += 1


def estimate_advantages(
    args: Args, rollout: Rollout, reward: np.ndarray, value: np.ndarray, next_value: np.ndarray
) -> np.ndarray:
    """GAE. A truncation ends the sum, as a termination does, but bootstraps from the final observation."""
    advantage = reward + args.gamma * next_value * ~rollout.terminated - value  # the TD errors
    decay = args.gamma * args.gae_lambda * (rollout.episode_step > 0)
    for t in reversed(range(1, len(advantage))):
        advantage[t - 1] += decay[t] * advantage[t]
    return advantage.astype(np.float32)


# --- PPO
class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    log_prob: Tensor  # this and the value are from before the update
    value: Tensor
    advantage: Tensor


class PPO(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = ("actor", "critic", "optimizer")
    constant_names = ("parameters",)

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: torch.device) -> None:
        super().__init__(device)
        self.args = args
        self.actor = Actor(args, obs_size, low, high).to(device)
        self.critic = Critic(args, obs_size).to(device)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = Adam(self.parameters, lr=args.learning_rate, eps=1e-5)  # a faster torch.optim.Adam

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        return self.host_actor(torch.from_numpy(obs)).numpy()

    def get_action_std(self) -> np.ndarray:
        return np.exp(self.host_actor.log_std.numpy())

    @torch.no_grad()
    def evaluate_rollout(self, rollout: Rollout) -> list[np.ndarray]:
        """The log-densities, the values and the next values, each of shape (num_steps, num_envs)."""
        obs, action, next_obs = (
            self.to_device(x).flatten(0, 1) for x in (rollout.obs, rollout.action, rollout.next_obs)
        )
        with evaluation_mode(self.actor, self.critic):
            outputs = self.actor.evaluate_actions(obs, action)[0], self.critic(obs), self.critic(next_obs)
        return [output.view(rollout.reward.shape).numpy(force=True) for output in outputs]

    def compute_policy_loss(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """The negated clipped surrogate objective."""
        if self.args.norm_adv:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - self.args.clip_coef, 1 + self.args.clip_coef)
        return -torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()

    def compute_value_loss(self, value: Tensor, old_value: Tensor, advantage: Tensor) -> Tensor:
        """Half the squared error from the value target, which is old_value + advantage."""
        change = value - old_value
        squared_error = (change - advantage).square()
        if self.args.clip_vloss:
            clipped_change = change.clamp(-self.args.clip_coef, self.args.clip_coef)
            squared_error = torch.maximum(squared_error, (clipped_change - advantage).square())
        return squared_error.mean() / 2

    def update(self, *minibatches: Tensor) -> Metrics:
        """One epoch. The arguments are the fields of a Batch, each of shape (num_minibatches, minibatch_size, ...)."""
        history = []
        for batch in map(Batch, *minibatches, strict=True):
            log_prob, entropy = self.actor.evaluate_actions(batch.obs, batch.action)
            log_ratio = log_prob - batch.log_prob
            policy_loss = self.compute_policy_loss(log_ratio, batch.advantage)
            value_loss = self.compute_value_loss(self.critic(batch.obs), batch.value, batch.advantage)
            loss = policy_loss + self.args.vf_coef * value_loss - self.args.ent_coef * entropy
            self.optimizer.zero_grad()
            loss.backward()
            clip_grad_norm_(self.parameters, self.args.max_grad_norm)
            self.optimizer.step()
            history.append((policy_loss, value_loss, entropy, log_ratio))
        policy_loss, value_loss, entropy, log_ratio = (torch.stack(x).detach() for x in zip(*history, strict=True))
        return dict(
            policy_loss=policy_loss.mean(),
            value_loss=value_loss.mean(),
            entropy=entropy.mean(),
            old_approx_kl=-log_ratio.mean(),
            approx_kl=(log_ratio.expm1() - log_ratio).mean(),
            clipfrac=(log_ratio.expm1().abs() > self.args.clip_coef).float().mean(),
        )


# --- Epochs (shared from ppo_continuous_action.py)
def make_batch(args: Args, agent: PPO, rollout: Rollout, reward: np.ndarray) -> list[np.ndarray]:
    """The fields of a Batch. Computing values and log-densities here leaves only the actor's mean to each env step."""
    log_prob, value, next_value = agent.evaluate_rollout(rollout)
    advantage = estimate_advantages(args, rollout, reward, value, next_value)
    fields = rollout.obs, rollout.action, log_prob, value, advantage
    return [field[rollout.episode_step >= 0] for field in fields]  # without a batched env's autoreset steps


def run_epochs(
    args: Args, update: DeviceUpdate, batch: list[np.ndarray], lr_fraction: float, rng: Generator
) -> dict[str, SupportsFloat]:
    for _ in range(args.update_epochs):
        order = np.resize(rng.permutation(len(batch[0])), args.batch_size)  # repeats fill in for autoreset steps
        indices = order[args.batch_size % args.num_minibatches :].reshape(args.num_minibatches, -1)
        metrics = update(lr_fraction, *(field.take(indices, 0) for field in batch))
        if args.target_kl is not None and metrics["approx_kl"] > args.target_kl:
            break
    *_, value, advantage = batch
    explained_variance = 1 - advantage.var() / ((value + advantage).var() + 1e-12)
    learning_rate = args.learning_rate * lr_fraction
    return {**metrics, "explained_variance": explained_variance, "charts/learning_rate": learning_rate}


# --- Training loop
def train(
    args: Args,
    step_hook: StepHook | None = None,
    *,
    env_factory: EnvConstructor | None = None,
    callback: Callback | None = None,
) -> Summary:
    """Train, and return the final `eval_return`, the `global_step` and the `run_dir`."""
    with Run(args, SCRIPT, step_hook, env_factory, callback) as run, use_device(args, single_thread=True) as device:
        envs = run.envs
        rollout = Rollout(args, envs.obs_size, envs.action_size)
        agent = PPO(args, envs.obs_size, envs.low, envs.high, device)
        normalizer = Normalizer(args, envs.obs_size)
        update = DeviceUpdate(args, agent)  # calls agent.update on the device
        run.restore_or_initialize(agent=agent, normalizer=normalizer, rollout=rollout)
        total_rollouts = (args.total_timesteps - args.obs_norm_warmup) // args.batch_size

        while envs.global_step < args.total_timesteps and not run.is_stopped:
            normalizer.update_obs(envs.valid_obs)
            if envs.global_step < args.obs_norm_warmup:
                envs.step(agent.scale_action(run.rng.uniform(-1, 1, (args.num_envs, envs.action_size))))
            else:
                if rollout.size == 0:
                    rollout.noise = agent.get_action_std() * run.rng.standard_normal(rollout.noise.shape, np.float32)
                obs_stats = normalizer.get_obs_stats()
                obs = standardize(envs.obs, obs_stats).astype(np.float32)
                action = agent.select_action(obs) + rollout.noise[rollout.size]
                transition = envs.step(agent.scale_action(action))  # the env gets it clipped, the update unclipped
                rollout.add(obs, action, standardize(transition.next_obs, obs_stats), transition)

            if rollout.size == args.num_steps:
                rollout.size = 0
                normalizer.update_returns(rollout.reward, rollout.episode_step)
                batch = make_batch(args, agent, rollout, standardize(rollout.reward, normalizer.get_reward_stats()))
                rollout_index = max(0, (envs.global_step - args.obs_norm_warmup) // args.batch_size - 1)
                lr_fraction = 1 - rollout_index / total_rollouts if args.anneal_lr else 1.0
                run.log_metrics(run_epochs(args, update, batch, lr_fraction, run.rng))
            run.end_step()  # logs episodes, evaluates and saves
        return run.finish()


def parse_args(argv: list[str] | None = None) -> Args:
    return parse_command_line(Args, SCRIPT, argv, fast_preset=FAST)


if __name__ == "__main__":
    with exit_on_error():
        train(parse_args())
