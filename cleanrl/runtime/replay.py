"""N-step replay storage. The backends hold the ring buffer on the device; this module stages transitions for it."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from cleanrl.runtime.args import OffPolicyArgs
from cleanrl.runtime.errors import require
from cleanrl.runtime.memory import require_memory
from cleanrl.runtime.state import StateDict, Stateful, StateReader, join_key
from cleanrl.runtime.vector_envs import Transition

MAX_INLINE_TRANSITIONS = 256  # the most that are transferred with each update round
CHECKPOINT_CHUNK_FLOATS = 2**22


class ReplayStorage(Stateful, ABC):
    """A ring buffer of unnormalized float32 transitions: [obs, action, next_obs, reward, discount].

    The latest steps are staged on the host. A transition is complete from the start, as a one-step transition, and
    later steps of its episode extend it to `n_step`. So sampling costs the same for any `n_step`.

    With `keeps_one_step_obs`, the observation one step ahead is stored too: see `split_one_step_obs`.
    """

    state_names = ("insert_count", "obs_origin")
    constant_names: ClassVar[tuple[str, ...]] = (
        "capacity",
        "widths",
        "has_obs_change",
        "storage",
        "staged",
        "staged_indices",
        "step_count",
        "latest_indices",
        "unwritten_steps",
    )

    def __init__(
        self, args: OffPolicyArgs, obs_size: int, action_size: int, available_memory: int, keeps_one_step_obs: bool
    ) -> None:
        self.args = args
        self.capacity = args.buffer_size
        self.has_obs_change = keeps_one_step_obs and args.n_step > 1
        self.widths = [obs_size, action_size + obs_size * self.has_obs_change, obs_size, 1, 1]
        require_memory(4 * self.capacity * sum(self.widths), available_memory, "--buffer-size")
        require(self.capacity < 2**31, "--buffer-size must be below 2147483648")
        self.insert_count = 0
        # With --normalize-obs, observations are stored relative to the first, since float32 has only 7 digits.
        self.obs_origin = np.zeros(obs_size)
        steps_per_round = math.ceil(args.policy_frequency / (args.updates_per_step * args.num_envs))
        steps_per_write = min(steps_per_round, max(1, MAX_INLINE_TRANSITIONS // args.num_envs - args.n_step + 1))
        staged_steps = min(steps_per_write + args.n_step - 1, self.capacity // args.num_envs)
        self.staged = np.zeros((staged_steps, args.num_envs, sum(self.widths)), np.float32)
        self.staged_indices = np.zeros((staged_steps, args.num_envs), np.int32)
        self.latest_indices = np.zeros(0, int)  # of the transitions that the latest step added
        self.unwritten_steps = 0
        self.reset_staged_indices()

    @property
    def storage_shape(self) -> tuple[int, int]:
        """The row after the last takes a batched env's autoreset steps, and is never sampled."""
        return self.capacity + 1, sum(self.widths)

    def __len__(self) -> int:
        return min(self.insert_count, self.capacity)

    @abstractmethod
    def write(self, indices: np.ndarray, transitions: np.ndarray) -> None:
        """Copy `transitions` to these indices of the device's storage."""

    @abstractmethod
    def read(self, indices: np.ndarray) -> np.ndarray:
        """The transitions at these indices, on the host."""

    @abstractmethod
    def read_storage(self) -> np.ndarray:
        """The whole storage on the host; on a CPU, a view."""

    def get_staged_step(self, age: int) -> np.ndarray:
        """The transitions of `age` steps before the latest, as a view of shape (num_envs, width)."""
        return self.staged[(self.step_count - 1 - age) % len(self.staged)]

    def reset_staged_indices(self) -> None:
        self.step_count = self.insert_count // self.args.num_envs
        indices = np.arange(self.insert_count - self.staged_indices.size, self.insert_count) % self.capacity
        self.staged_indices[...] = np.roll(indices.reshape(self.staged_indices.shape), self.step_count, 0)

    def add(self, transition: Transition, action: np.ndarray) -> None:
        """Stage one step of every env. `action` is in the normalized action space."""
        if self.unwritten_steps + self.args.n_step > len(self.staged):
            self.flush()
        if self.insert_count == 0 and self.args.normalize_obs:
            self.obs_origin = transition.obs[0].astype(np.float64)
        obs = transition.obs - self.obs_origin
        next_obs = transition.next_obs - self.obs_origin
        if self.has_obs_change:
            action = np.concatenate([action, transition.next_obs - transition.obs], 1)
        reward = transition.reward[:, None]
        discount = self.args.gamma * ~transition.terminated[:, None]  # 0 after a termination, not after a truncation
        slot = self.step_count % len(self.staged)
        self.staged[slot] = np.concatenate([obs, action, next_obs, reward, discount], 1)
        is_valid = transition.episode_step >= 0
        valid_count = int(np.count_nonzero(is_valid))
        self.latest_indices = np.arange(self.insert_count, self.insert_count + valid_count) % self.capacity
        self.staged_indices[slot] = self.capacity
        self.staged_indices[slot, is_valid] = self.latest_indices
        self.insert_count += valid_count
        self.step_count += 1
        self.unwritten_steps += 1
        for age in range(1, self.args.n_step):
            earlier = self.get_staged_step(age)
            earlier_reward = earlier[:, -2:-1]
            earlier_discount = earlier[:, -1:]
            extended = [next_obs, earlier_reward + earlier_discount * reward, earlier_discount * discount]
            is_same_episode = transition.episode_step >= age
            earlier[is_same_episode, -obs.shape[1] - 2 :] = np.concatenate(extended, 1)[is_same_episode]

    def sample_obs(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Raw observations on the host. Updates sample on the device instead."""
        self.flush()
        return self.read(rng.integers(len(self), size=count))[:, : len(self.obs_origin)] + self.obs_origin

    def flush(self) -> None:
        if self.unwritten_steps:
            self.write(self.staged_indices.ravel(), self.staged.reshape(self.staged_indices.size, -1))
            self.unwritten_steps = 0

    def take_staged(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The indices and transitions that a round must write before it samples, in constant shapes, and the size."""
        count = self.staged_indices.size
        if count > MAX_INLINE_TRANSITIONS:  # too many to transfer again with each of a step's rounds
            self.flush()
            count = 0
        self.unwritten_steps = 0
        transitions = self.staged.reshape(self.staged_indices.size, -1)
        return self.staged_indices.ravel()[:count], transitions[:count], len(self)

    def save_state(self, prefix: str) -> StateDict:
        self.flush()
        state = super().save_state(prefix)
        transitions = self.read_storage()[: len(self)]
        chunk_size = CHECKPOINT_CHUNK_FLOATS // sum(self.widths) + 1
        for start in range(0, len(self), chunk_size):  # views, so that neither saving nor loading copies the storage
            state[join_key(prefix, f"transitions/{start}")] = transitions[start : start + chunk_size]
        return state

    def load_state(self, prefix: str, reader: StateReader) -> None:
        super().load_state(prefix, reader)
        self.reset_staged_indices()
        start = 0
        while start < len(self):
            chunk = reader.read(join_key(prefix, f"transitions/{start}"))
            self.write(np.arange(start, start + len(chunk), dtype=np.int32), chunk)
            is_in_chunk = (start <= self.staged_indices) & (self.staged_indices < start + len(chunk))
            self.staged[is_in_chunk] = chunk[self.staged_indices[is_in_chunk] - start]
            start += len(chunk)


def split_one_step_obs(args: OffPolicyArgs, batch: Any) -> tuple[Any, Any]:
    """A batch from a buffer with `keeps_one_step_obs`, and its observations one step ahead.

    Above an `n_step` of 1, `next_obs` is further ahead, so the first step's change is stored after the action.
    """
    if args.n_step == 1:
        return batch, batch.next_obs
    obs_size = batch.obs.shape[1]
    return batch._replace(action=batch.action[:, :-obs_size]), batch.obs + batch.action[:, -obs_size:]


class NewTransitions(Stateful):
    """The transitions that no round has taken yet, for priorities that are kept on the device."""

    state_names = ("start",)

    def __init__(self, args: OffPolicyArgs) -> None:
        self.args = args
        self.start = 0

    def take_indices(self, insert_count: int) -> np.ndarray:
        """The indices of the oldest ones. A compiled round needs a constant number, so `buffer_size` pads them."""
        args = self.args
        size = max(256, math.ceil(2 * args.policy_frequency / args.updates_per_step))  # faster than they arrive
        numbers = max(self.start, insert_count - args.buffer_size) + np.arange(size)
        self.start = min(int(numbers[-1]) + 1, insert_count)
        return np.where(numbers < insert_count, numbers % args.buffer_size, args.buffer_size)
