"""Envs that one process steps in turn, and the arrays through which a step's actions and results pass."""

from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np

from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.envs import CheckedEnv, EnvDescription, compute_step_checksum
from cleanrl.runtime.errors import require

# Not a `type` statement, which a bundle could not pickle for its workers.
ResetResult = tuple[dict[str, float], np.ndarray]  # the scalars of the episode that ended, and the observation


class StepArrays(NamedTuple):
    action: np.ndarray  # (num_envs, *action_shape)
    next_obs: np.ndarray
    reward: np.ndarray
    checksum: np.ndarray  # of the observation and the reward
    terminated: np.ndarray
    done: np.ndarray  # terminated or truncated

    @staticmethod
    def get_record_dtype(description: EnvDescription) -> np.dtype:
        fields: list[Any] = [
            ("action", description.action_dtype, description.action_shape),
            ("next_obs", np.float64, (description.obs_size,)),
            ("reward", np.float64),
            ("checksum", np.uint32),
            ("terminated", bool),
            ("done", bool),
        ]
        return np.dtype(fields, align=True)

    @classmethod
    def view_buffer(cls, buffer: Any, description: EnvDescription, env_indices: range) -> Self:
        """The buffer has one record per env."""
        records = np.ndarray(env_indices.stop, cls.get_record_dtype(description), buffer)[env_indices.start :]
        return cls(*(records[name] for name in cls._fields))


class EnvSlice:
    """All of a run's envs, or one worker's share of them."""

    def __init__(self, factory: EnvFactory, env_count: int, renders_first: bool, stack: ExitStack) -> None:
        self.envs: list[CheckedEnv] = []
        for index in range(env_count):
            self.envs.append(factory.make_env(renders_first and index == 0, shares_process=env_count > 1))
            stack.callback(self.envs[-1].close)
        are_distinct = len({id(env.env.unwrapped) for env in self.envs}) == env_count
        require(are_distinct, f"{factory.env_id} returned one env twice: it must construct a new env at each call")
        self.description = self.envs[0].get_description()
        buffer = bytearray(env_count * StepArrays.get_record_dtype(self.description).itemsize)
        self.arrays = StepArrays.view_buffer(buffer, self.description, range(env_count))

    def step_envs(self) -> None:
        action, next_obs, rewards, checksums, terminations, done = self.arrays
        for index, env in enumerate(self.envs):
            obs, reward, terminated, truncated = env.step(action[index, ...].copy())
            next_obs[index] = obs
            rewards[index] = reward
            checksums[index] = compute_step_checksum(obs, reward)
            terminations[index] = terminated
            done[index] = terminated or truncated

    def reset_envs(self, seeds: dict[int, int]) -> list[ResetResult]:
        """`seeds` is by env index, in ascending order."""
        return [(self.envs[index].get_episode_scalars(), self.envs[index].reset(seed)) for index, seed in seeds.items()]
