"""TD7 in PyTorch: Fujimoto et al. (2023), https://arxiv.org/abs/2306.02451.

TD3 with four additions: learned state and state-action embeddings, value clipping, loss-adjusted prioritized replay,
and policy checkpoints.

    python td7_continuous_action.py --env-id Pendulum-v1 --total-timesteps 8000 --learning-starts 1000
"""

import copy
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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
from cleanrl.runtime.policy import ActorArrays
from cleanrl.runtime.replay import NewTransitions, split_one_step_obs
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
    get_module_arrays,
    make_target,
    use_device,
)
from cleanrl.runtime.torch_kernels import Adam, FastSequential
from cleanrl.runtime.vector_envs import Transition

__all__ = ["FAST", "Args", "RunError", "parse_args", "train"]

SCRIPT = ScriptInfo(name="td7_continuous_action", framework="torch", activation="relu", squash="tanh")
MAX_SCORED_STEPS = 2000  # a longer episode is scored in parts of this length
MAX_ROUNDS_PER_ITERATION = 20  # so that a run can stop during the updates that follow an assessment
FAN_OUT = 32  # children per node of the priority tree


@dataclass(kw_only=True)
class Args(OffPolicyArgs, TorchArgs):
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
def make_mlp(input_size: int, hidden_sizes: tuple[int, ...], output_size: int, activation: type[nn.Module]) -> Any:
    layers: list[nn.Module] = []
    for hidden_size in hidden_sizes:
        layers += [nn.Linear(input_size, hidden_size), activation()]
        input_size = hidden_size
    return FastSequential(*layers, nn.Linear(input_size, output_size))  # a faster nn.Sequential


class AvgL1Norm(nn.Module):
    """Divides by the mean magnitude, so that an embedding can neither collapse nor grow."""

    def forward(self, x: Tensor) -> Tensor:
        return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)


class Encoder(nn.Module):
    """z_s = state(obs), and z_sa = self(z_s, action). Both are as wide as the first hidden layer."""

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        width = args.hidden_sizes[0]
        self.state = make_mlp(obs_size, args.hidden_sizes, width, nn.ELU).append(AvgL1Norm())
        self.state_action = make_mlp(width + action_size, args.hidden_sizes, width, nn.ELU)

    def forward(self, z_s: Tensor, action: Tensor) -> Tensor:
        return self.state_action(torch.cat([z_s, action], -1))


class Critic(nn.Module):
    """Q(obs, action, z_s, z_sa), with the action in the normalized action space."""

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        width = args.hidden_sizes[0]
        self.features = FastSequential(nn.Linear(obs_size + action_size, width), AvgL1Norm())
        self.net = make_mlp(3 * width, args.hidden_sizes, 1, nn.ELU)

    def forward(self, obs: Tensor, action: Tensor, z_s: Tensor, z_sa: Tensor) -> Tensor:
        features = self.features(torch.cat([obs, action], -1))
        return self.net(torch.cat([features, z_sa, z_s], -1)).squeeze(-1)


class Actor(nn.Module):
    """A deterministic policy in the normalized action space, [-1, 1] in each dimension."""

    action_scale: Tensor
    action_bias: Tensor

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray) -> None:
        super().__init__()
        width = args.hidden_sizes[0]
        self.features = FastSequential(nn.Linear(obs_size, width), AvgL1Norm())
        self.net = make_mlp(2 * width, args.hidden_sizes, len(low), nn.ReLU)
        self.register_buffer("action_scale", torch.tensor((high - low) / 2))
        self.register_buffer("action_bias", torch.tensor((high + low) / 2))

    def forward(self, obs: Tensor, z_s: Tensor) -> Tensor:
        return self.net(torch.cat([self.features(obs), z_s], -1)).tanh()

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map the normalized action space to the env's, in float64. The midpoint is added here, once."""
        return self.action_bias.numpy() + self.action_scale.numpy() * action


class EncodedActor(nn.Module):
    """All that acting needs."""

    def __init__(self, state_encoder: nn.Module, actor: Actor) -> None:
        super().__init__()
        self.state_encoder = state_encoder
        self.actor = actor

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(obs, self.state_encoder(obs))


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


# --- Prioritized replay
class Priorities(Stateful):
    """A sum tree on the device. `levels[0]` has the transitions' priorities, and each further level their sums."""

    state_names = ("levels", "maximum")

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.levels: list[Tensor] = []
        node_count = capacity + 1  # the last takes the padding of `new_indices`
        while node_count > 1:
            node_count = math.ceil(node_count / FAN_OUT)
            self.levels.append(torch.zeros(node_count * FAN_OUT, device=device))
        self.maximum = torch.ones((), device=device)  # what a new transition gets

    def update(self, indices: Tensor, priorities: Tensor) -> None:
        """An index that appears twice gets the higher of its priorities."""
        self.maximum.clamp_(min=priorities.max())
        self.levels[0].scatter_reduce_(0, indices, priorities, "amax", include_self=False)
        for children, parents in itertools.pairwise(self.levels):
            indices = indices // FAN_OUT
            parents.scatter_(0, indices, children.view(-1, FAN_OUT)[indices].sum(1))

    def sample(self, batch_size: int) -> Tensor:
        """Indices in proportion to their priorities, by choosing a child at each level."""
        indices = self.maximum.new_zeros(batch_size, dtype=torch.int64)
        for level in reversed(self.levels):
            sums = level.view(-1, FAN_OUT)[indices].cumsum(1)  # (batch_size, FAN_OUT)
            threshold = (1 - torch.rand_like(sums[:, -1:])) * sums[:, -1:]  # above 0, so an empty child is skipped
            indices = FAN_OUT * indices + (sums < threshold).sum(1)
        return indices


# --- TD7
class TD7(Agent):
    """The networks and their update, all in the normalized action space."""

    state_names = (
        "update_count",
        "encoder",
        "fixed_encoder",
        "target_encoder",
        "actor",
        "critics",
        "target_actor",
        "target_critics",
        "encoder_optimizer",
        "actor_optimizer",
        "critic_optimizer",
        "seen_range",
        "clip_range",
        "priorities",
        "checkpoint_actor",
        "has_checkpoint",
    )
    constant_names = ("encoded_actor",)

    def __init__(self, args: Args, obs_size: int, low: np.ndarray, high: np.ndarray, device: torch.device) -> None:
        super().__init__(device)
        self.args = args
        self.update_count = 0
        self.encoder = Encoder(args, obs_size, len(low)).to(device)
        self.actor = Actor(args, obs_size, low, high).to(device)
        self.critics = nn.ModuleList(Critic(args, obs_size, len(low)) for _ in range(2)).to(device)
        self.fixed_encoder = make_target(self.encoder)  # as of the last copy, for the actor and the critics
        self.target_encoder = make_target(self.encoder)  # as of the one before, for their targets
        self.target_actor = make_target(self.actor)
        self.target_critics = make_target(self.critics)
        self.encoder_optimizer = Adam(self.encoder.parameters(), lr=args.learning_rate)  # a faster torch.optim.Adam
        self.actor_optimizer = Adam(self.actor.parameters(), lr=args.learning_rate)
        self.critic_optimizer = Adam(self.critics.parameters(), lr=args.learning_rate)
        self.seen_range = torch.tensor([1e30, -1e30], device=device)  # of all TD targets so far; empty at first
        self.clip_range = torch.zeros(2, device=device)  # the same, as of the last copy
        self.priorities = Priorities(args.buffer_size, device)
        self.encoded_actor = EncodedActor(self.fixed_encoder.state, self.actor)
        host_networks = Encoder(args, obs_size, len(low)).state, Actor(args, obs_size, low, high)
        self.checkpoint_actor = make_target(EncodedActor(*host_networks))  # unused until `save_checkpoint`
        self.has_checkpoint = False

    def get_acting_module(self) -> nn.Module:
        return self.encoded_actor

    def get_evaluated_module(self) -> Any:
        return self.checkpoint_actor if self.has_checkpoint else self.host_actor

    def select_action(self, obs: np.ndarray) -> np.ndarray:
        return self.get_evaluated_module()(torch.from_numpy(obs)).numpy()

    def select_latest_action(self, obs: np.ndarray) -> np.ndarray:
        return self.host_actor(torch.from_numpy(obs)).numpy()

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self.host_actor.actor.scale_action(action)

    def save_checkpoint(self) -> None:
        self.checkpoint_actor.load_state_dict(self.host_actor.state_dict())
        self.has_checkpoint = True

    def get_actor_arrays(self) -> ActorArrays:
        module = self.get_evaluated_module()
        arrays = get_module_arrays(module.actor)
        encoder_layers = get_module_arrays(module.state_encoder).layers
        return ActorArrays(arrays.layers[1:], arrays.others, features=arrays.layers[:1], encoder=encoder_layers)

    def compute_q_values(
        self, critics: nn.ModuleList, obs: Tensor, action: Tensor, z_s: Tensor, z_sa: Tensor
    ) -> Tensor:
        return torch.stack([critic(obs, action, z_s, z_sa) for critic in critics])  # (2, batch_size)

    def compute_encoder_loss(self, batch: Batch, one_step_obs: Tensor) -> Tensor:
        """z_sa predicts the next observation's z_s, which gets no gradient."""
        with torch.no_grad():
            next_z_s = self.encoder.state(one_step_obs)
        return nn.functional.mse_loss(self.encoder(self.encoder.state(batch.obs), batch.action), next_z_s)

    @torch.no_grad()
    def compute_td_target(self, batch: Batch) -> Tensor:
        """TD3's target, with the next value clipped to the range of earlier targets."""
        noise = self.args.policy_noise * torch.randn_like(batch.action)
        noise = noise.clamp(-self.args.noise_clip, self.args.noise_clip)
        z_s = self.target_encoder.state(batch.next_obs)
        next_action = (self.target_actor(batch.next_obs, z_s) + noise).clamp(-1, 1)
        z_sa = self.target_encoder(z_s, next_action)
        next_q_values = self.compute_q_values(self.target_critics, batch.next_obs, next_action, z_s, z_sa)
        return batch.reward + batch.discount * next_q_values.amin(0).clamp(*self.clip_range)

    def compute_critic_loss(self, batch: Batch, z_s: Tensor, td_target: Tensor) -> tuple[Tensor, Tensor, Metrics]:
        """The sum of both critics' Huber losses, and the transitions' new priorities."""
        q_values = self.compute_q_values(
            self.critics, batch.obs, batch.action, z_s, self.fixed_encoder(z_s, batch.action)
        )
        errors = (q_values - td_target).abs()  # (2, batch_size)
        losses = torch.where(errors < 1, errors.square() / 2, errors).mean(1)
        priorities = errors.detach().amax(0).clamp(min=1) ** self.args.priority_exponent
        qf1_values, qf2_values = q_values.detach().mean(1)
        qf1_loss, qf2_loss = losses.detach()
        metrics = dict(qf1_values=qf1_values, qf2_values=qf2_values, qf1_loss=qf1_loss, qf2_loss=qf2_loss)
        return losses.sum(), priorities, metrics

    def compute_actor_loss(self, obs: Tensor, z_s: Tensor) -> Tensor:
        """The negated value of the actor's actions, averaged over both critics."""
        action = self.actor(obs, z_s)
        return -self.compute_q_values(self.critics, obs, action, z_s, self.fixed_encoder(z_s, action)).mean()

    def update(
        self, replay_buffer: ReplayBuffer, obs_stats: Tensor | None, reward_stats: Tensor | None, new_indices: Tensor
    ) -> Metrics:
        """One round: `policy_frequency` updates of the encoder and the critics, then one of the actor."""
        self.priorities.update(new_indices.long(), self.priorities.maximum * (new_indices < self.args.buffer_size))
        for _ in range(self.args.policy_frequency):
            indices = self.priorities.sample(self.args.batch_size).clamp(max=replay_buffer.device_size - 1)
            batch, one_step_obs = split_one_step_obs(self.args, replay_buffer.gather(indices))
            batch = normalize_batch(batch, obs_stats, reward_stats)

            encoder_loss = self.compute_encoder_loss(batch, standardize(one_step_obs, obs_stats))
            self.encoder_optimizer.zero_grad()
            encoder_loss.backward()
            self.encoder_optimizer.step()

            td_target = self.compute_td_target(batch)
            self.seen_range[0].clamp_(max=td_target.min())
            self.seen_range[1].clamp_(min=td_target.max())
            z_s = self.fixed_encoder.state(batch.obs)
            critic_loss, priorities, metrics = self.compute_critic_loss(batch, z_s, td_target)
            self.critic_optimizer.zero_grad()
            critic_loss.backward()
            self.critic_optimizer.step()
            self.priorities.update(indices, priorities)

        with freeze(self.critics):
            actor_loss = self.compute_actor_loss(batch.obs, z_s)
        self.actor_optimizer.zero_grad()
        actor_loss.backward()
        self.actor_optimizer.step()
        return metrics | dict(qf_loss=critic_loss / 2, actor_loss=actor_loss, encoder_loss=encoder_loss)

    def update_targets(self) -> None:
        """The target encoder goes first, so that the targets keep the embeddings that they were trained on."""
        self.target_encoder.load_state_dict(self.fixed_encoder.state_dict())
        self.fixed_encoder.load_state_dict(self.encoder.state_dict())
        self.target_actor.load_state_dict(self.actor.state_dict())
        self.target_critics.load_state_dict(self.critics.state_dict())
        self.clip_range.copy_(self.seen_range)
        self.priorities.maximum.copy_(self.priorities.levels[0].max())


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
