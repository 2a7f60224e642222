"""Reading a natively batched env in any autoreset mode, EnvPool as one, and a batch of one as a single env."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from cleanrl.runtime.episode_info import SUCCESS_KEYS
from cleanrl.runtime.errors import EnvError, require, require_extra, translate_errors


def get_autoreset_mode(env: VectorEnv) -> AutoresetMode:
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def select_env_entry(batch: Any, index: int) -> Any:
    """One env's part of a batched observation or `info` value."""
    if isinstance(batch, Mapping):
        return {key: select_env_entry(value, index) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(select_env_entry(value, index) for value in batch)
    return batch[index] if np.ndim(batch) else batch


def select_env_info(info: Mapping[str, Any], index: int, keys: Iterable[str]) -> dict[str, Any]:
    """One env's entries under `keys`. The mask `_key` tells which envs have `key`."""
    present_keys = [key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][index])]
    return {key: select_env_entry(info[key], index) for key in present_keys}


def get_final_step(info: Mapping[str, Any], index: int, keys: Iterable[str]) -> tuple[Any, dict[str, Any]]:
    """The observation and the `info` that ended an env's episode, in the mode SAME_STEP."""
    if "final_obs" not in info:
        raise EnvError("the autoreset mode is SAME_STEP, but info has no final_obs: fix the env")
    final_obs = info["final_obs"]
    final_obs = select_env_entry(final_obs, index) if isinstance(final_obs, Mapping) else final_obs[index]
    final_info = info.get("final_info", info)
    if isinstance(final_info, Mapping):
        return final_obs, select_env_info(final_info, index, keys)
    return final_obs, final_info[index]


class EnvPoolEnv(VectorEnv):
    """EnvPool takes its seed at construction, so a seeded reset constructs it again."""

    def __init__(self, task: str, num_envs: int, **kwargs: Any) -> None:
        with require_extra("envpool"):
            import envpool
        require(task in envpool.list_all_envs(), f"EnvPool has no task {task}: see envpool.list_all_envs()")
        self.make_pool = lambda seed: envpool.make_gymnasium(task, num_envs=num_envs, seed=seed, **kwargs)
        with translate_errors(f"cannot make envpool:{task}: check --env-kwargs", Exception), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            self.pool = self.make_pool(0)
            self.single_observation_space = self.pool.observation_space
            self.single_action_space = self.pool.action_space
        require(self.pool.config["batch_size"] == num_envs, "EnvPool's asynchronous batch_size is not supported")
        self.num_envs = num_envs
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None:
            self.pool.close()
            self.pool = self.make_pool(seed % (2**31 - self.num_envs))  # it adds each env's index, in an int32
        return self.pool.reset()

    def step(self, actions: Any) -> Any:
        return self.pool.step(actions)

    def render(self) -> Any:
        return self.pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.pool.close()


class SingleEnv(gym.Env):
    """A batch of one behind the API of a single env, for evaluation and the tools."""

    def __init__(self, batch: VectorEnv, info_keys: Sequence[str] = ()) -> None:
        self.info_keys = (*SUCCESS_KEYS, *info_keys)  # other entries need not have one value per env
        self.batch = batch
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space
        self.metadata = batch.metadata
        self.spec = batch.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = self.batch.reset(seed=seed)
        return select_env_entry(obs, 0), {}

    def step(self, action: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.batch.step(action[None])
        if (terminated[0] or truncated[0]) and get_autoreset_mode(self.batch) is AutoresetMode.SAME_STEP:
            obs, info = get_final_step(info, 0, self.info_keys)
        else:
            obs = select_env_entry(obs, 0)
            info = select_env_info(info, 0, self.info_keys)
        return obs, reward[0], terminated[0], truncated[0], info

    def render(self) -> Any:
        frames = self.batch.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.batch.close()
