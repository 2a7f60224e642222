"""Stepping the training envs as one batch, and restoring their unfinished episodes on a resume."""

import math
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

import numpy as np

from cleanrl.runtime.args import GymnasiumArgs
from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.env_slice import EnvSlice
from cleanrl.runtime.envs import (
    CheckedEnv,
    EnvDescription,
    compute_step_checksum,
    require_bounded_actions,
    require_finite_step,
)
from cleanrl.runtime.errors import EnvError, UsageError, require_finite
from cleanrl.runtime.state import StateDict, Stateful, StateReader, join_key
from cleanrl.runtime.workers import WorkerEnv, WorkerPool

MAX_HISTORY_STEPS = 100_000  # per episode


class Transition(NamedTuple):
    """One step of every env."""

    obs: np.ndarray  # (num_envs, obs_size), raw and in float64
    next_obs: np.ndarray  # at an episode's end, its final observation rather than the next episode's first
    reward: np.ndarray
    terminated: np.ndarray
    episode_step: np.ndarray  # the number of earlier steps in the episode; -1 for an autoreset, which is no transition


class EpisodeResult(NamedTuple):
    global_step: int
    episodic_return: float
    length: float
    scalars: Mapping[str, float] = {}  # from `info`, by their tags


class Reset(NamedTuple):
    env_index: int
    seed: int
    scalars: dict[str, float]  # of the episode that ended
    obs: np.ndarray


class EvaluationEnv(Protocol):
    def get_description(self) -> EnvDescription: ...

    def get_episode_scalars(self) -> dict[str, float]: ...

    def reset(self, seed: int) -> np.ndarray: ...

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]: ...

    def render(self) -> np.ndarray: ...


class TrainingEnvs(Stateful, ABC):
    """What a Run needs from its envs."""

    description: EnvDescription
    evaluation_env: EvaluationEnv
    obs: np.ndarray

    def __init__(self) -> None:
        self.global_step = 0
        self.finished_episodes: list[EpisodeResult] = []
        self.is_active = False  # true during a call into an env, and after one that raised

    @property
    def obs_size(self) -> int:
        return self.description.obs_size

    @property
    def action_size(self) -> int:
        return len(self.description.low)

    @property
    def low(self) -> np.ndarray:
        return self.description.low

    @property
    def high(self) -> np.ndarray:
        return self.description.high

    @abstractmethod
    def start_episodes(self) -> None:
        """Reset every env."""

    @abstractmethod
    def restore_episodes(self) -> bool:
        """Bring the simulators to the loaded state. Returns whether that succeeded."""


class GymnasiumEnvs(TrainingEnvs):
    """What a script's loop needs from its envs."""

    def __init__(self, args: GymnasiumArgs, description: EnvDescription, rng: np.random.Generator) -> None:
        super().__init__()
        self.description = description
        self.rng = rng
        if args.resume is None:
            require_bounded_actions(description, args.env_id)
        self.obs = np.zeros((args.num_envs, self.obs_size))
        self.episode_lengths = np.zeros(args.num_envs, np.int64)
        self.episode_returns = np.zeros(args.num_envs)

    @property
    def valid_obs(self) -> np.ndarray:
        """`obs` without the envs whose next step is an autoreset."""
        return self.obs

    def evaluate_goals(self, achieved_goals: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The env's rewards and `terminated` flags for a batch of goals."""
        raise UsageError("a natively batched env has no compute_reward: choose a single env, with --num-envs")

    @abstractmethod
    def step_envs(self, action: np.ndarray) -> Transition:
        """Call the envs, clear `is_active`, and only then change the state, so that it can be saved after a failure."""

    def step(self, action: np.ndarray) -> Transition:
        """Step every env, and reset those whose episode ends. `action` is flat and in the env's units."""
        if not math.isfinite(np.vdot(action, action)):
            require_finite(self.global_step, {"the action": action})
        self.is_active = True
        try:
            return self.step_envs(self.description.clip_action(action))
        except EnvError as error:
            raise EnvError(f"step {self.global_step + len(action)}: {error}") from None


class VectorEnvs(GymnasiumEnvs):
    """Single envs, in this process or in workers. Each episode has its own seed, so that it can be replayed."""

    state_names = ("global_step", "obs", "episode_seeds", "episode_lengths", "episode_returns")

    def __init__(self, args: GymnasiumArgs, factory: EnvFactory, rng: np.random.Generator, stack: ExitStack) -> None:
        renders_first = args.capture_video and not args.eval_frequency
        self.runner: EnvSlice | WorkerPool
        if args.async_envs:
            worker_count = min(args.num_envs, args.num_workers or os.process_cpu_count() or 1)
            self.runner = WorkerPool(factory, args.num_envs, worker_count, renders_first, stack)
        else:
            self.runner = EnvSlice(factory, args.num_envs, renders_first, stack)
        super().__init__(args, self.runner.description, rng)
        self.envs: Sequence[CheckedEnv | WorkerEnv] = self.runner.envs
        # The final evaluation reuses a training env. Periodic ones get a process, which shares no state with training.
        self.evaluation_env = self.envs[0]
        if args.eval_frequency:
            self.evaluation_env = start_evaluation_worker(factory, args.capture_video, stack)

        self.episode_seeds = np.zeros(args.num_envs, np.int64)
        # For each env's current episode: its actions, and a uint32 checksum of the reset's and each step's result.
        self.action_history = [bytearray() for _ in self.envs]
        self.checksum_history = [bytearray() for _ in self.envs]

    def reset_envs(self, indices: list[int]) -> list[Reset]:
        seeds = dict(zip(indices, self.rng.integers(2**31, size=len(indices)).tolist(), strict=True))
        results = self.runner.reset_envs(seeds)
        resets = [Reset(index, seeds[index], *result) for index, result in zip(indices, results, strict=True)]
        require_finite_step(np.array([reset.obs for reset in resets]))
        return resets

    def record_resets(self, resets: list[Reset]) -> None:
        self.obs = self.obs.copy()  # a Transition refers to the previous array
        for index, seed, _, obs in resets:
            self.obs[index] = obs
            self.episode_seeds[index] = seed
            self.episode_lengths[index] = 0
            self.episode_returns[index] = 0
            self.action_history[index] = bytearray()
            self.checksum_history[index] = bytearray(struct.pack("I", compute_step_checksum(obs, 0.0)))

    def start_episodes(self) -> None:
        try:
            self.record_resets(self.reset_envs(list(range(len(self.envs)))))
        except EnvError as error:
            raise EnvError(f"reset at step {self.global_step}: {error}") from None

    def step_envs(self, action: np.ndarray) -> Transition:
        arrays = self.runner.arrays
        arrays.action[...] = action
        self.runner.step_envs()
        next_obs = arrays.next_obs.copy()
        reward = arrays.reward.copy()
        require_finite_step(next_obs, reward)
        done_indices = arrays.done.nonzero()[0].tolist()
        resets = self.reset_envs(done_indices) if done_indices else []

        self.is_active = False
        transition = Transition(self.obs, next_obs, reward, arrays.terminated.copy(), self.episode_lengths)
        self.obs = next_obs
        self.episode_lengths = self.episode_lengths + 1
        self.episode_returns += reward
        for index, checksum in enumerate(arrays.checksum.tolist()):
            if len(self.checksum_history[index]) <= 4 * MAX_HISTORY_STEPS:
                self.action_history[index] += action[index].tobytes()
                self.checksum_history[index] += struct.pack("I", checksum)
        if resets:
            for index, _, scalars, _ in resets:
                # Each env's transition has its own step number, since TensorBoard shows one point per step.
                step = self.global_step + index + 1
                episode = EpisodeResult(step, self.episode_returns[index], int(self.episode_lengths[index]), scalars)
                self.finished_episodes.append(episode)
            self.record_resets(resets)
        self.global_step += len(action)
        return transition

    def evaluate_goals(self, achieved_goals: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.envs[0].evaluate_goals(achieved_goals, goals)

    def save_state(self, prefix: str) -> StateDict:
        state = super().save_state(prefix)
        for name in "action_history", "checksum_history":
            histories = getattr(self, name)
            state[join_key(prefix, name)] = np.frombuffer(b"".join(histories), np.uint8)
            state[join_key(prefix, f"{name}_sizes")] = np.array([len(history) for history in histories])
        return state

    def load_state(self, prefix: str, reader: StateReader) -> None:
        super().load_state(prefix, reader)
        for name in "action_history", "checksum_history":
            offsets = np.cumsum(reader.read(join_key(prefix, f"{name}_sizes")))[:-1]
            histories = np.split(reader.read(join_key(prefix, name)), offsets)
            setattr(self, name, [bytearray(history) for history in histories])

    def restore_episodes(self) -> bool:
        """Replay each unfinished episode. No action is sent after the first observation or reward that differs."""
        for index, env in enumerate(self.envs):
            actions = np.frombuffer(bytes(self.action_history[index]), self.description.action_dtype)
            actions = actions.reshape(-1, *self.description.action_shape)
            checksums = np.frombuffer(bytes(self.checksum_history[index]), np.uint32)
            if len(actions) != self.episode_lengths[index]:  # the episode is longer than MAX_HISTORY_STEPS
                return False
            if len(checksums) != len(actions) + 1:  # the episode began in a format-1 run
                checksums = checksums[:0]
            obs = env.replay_episode(int(self.episode_seeds[index]), actions, checksums)
            if obs is None or not np.array_equal(obs.astype(np.float32), self.obs[index].astype(np.float32)):
                return False
            self.obs[index] = obs
        return True


def start_evaluation_worker(factory: EnvFactory, render: bool, stack: ExitStack) -> WorkerEnv:
    try:
        return WorkerPool(factory, env_count=1, worker_count=1, renders_first=render, stack=stack).envs[0]
    except Exception as error:
        remedy = "omit it, and the final evaluation needs none"
        raise UsageError(f"--eval-frequency needs a second instance of {factory.env_id}: {remedy} ({error})") from None
