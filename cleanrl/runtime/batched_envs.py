"""Training on a natively batched env: a `vector_entry_point` in any autoreset mode, or EnvPool."""

from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from cleanrl.runtime.args import GymnasiumArgs
from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.envs import API_REMEDY, describe_env, require_finite_step
from cleanrl.runtime.episode_info import SUCCESS_KEYS, EpisodeInfo
from cleanrl.runtime.errors import EnvError, UsageError, translate_errors
from cleanrl.runtime.generators import seed_global_generators
from cleanrl.runtime.observations import flatten_observation
from cleanrl.runtime.vector_adapters import SingleEnv, get_autoreset_mode, get_final_step, select_env_info
from cleanrl.runtime.vector_envs import (
    EpisodeResult,
    EvaluationEnv,
    GymnasiumEnvs,
    Transition,
    start_evaluation_worker,
)


class BatchedEnvs(GymnasiumEnvs):
    """In the mode NEXT_STEP, an env spends one step on its reset. That step has an `episode_step` of -1."""

    state_names = ("global_step",)

    def __init__(self, args: GymnasiumArgs, factory: EnvFactory, rng: np.random.Generator, stack: ExitStack) -> None:
        self.factory = factory
        self.stack = stack
        self.batch_stack = stack.enter_context(ExitStack())
        with factory.translate_construction_errors():
            self.batch = self.batch_stack.enter_context(closing(factory.make_vector_env(args.num_envs)))
        super().__init__(args, describe_env(SingleEnv(self.batch), args.env_id), rng)
        self.mode = get_autoreset_mode(self.batch)
        self.info_keys = (*SUCCESS_KEYS, *args.log_info)
        if args.eval_frequency or args.capture_video:
            self.evaluation_env = start_evaluation_worker(factory, args.capture_video, stack)

    @cached_property
    def evaluation_env(self) -> EvaluationEnv:  # type: ignore[override]
        """For the final evaluation, a batch of one replaces the training batch, so only one instance is ever open."""
        self.batch_stack.close()
        return self.stack.enter_context(closing(self.factory.make_env()))

    @property
    def valid_obs(self) -> np.ndarray:
        return self.obs[self.episode_lengths >= 0]

    def convert_obs(self, obs: Any, is_batch: bool = True) -> np.ndarray:
        try:
            flat_obs = flatten_observation(obs, self.description.obs_components, allow_batch=is_batch)
        except UsageError as error:
            raise EnvError(f"{error}: fix the env or its single_observation_space") from None
        if is_batch and flat_obs.shape != self.obs.shape:
            raise EnvError(f"expected observations of shape {self.obs.shape}, got {flat_obs.shape}: fix the env")
        return flat_obs

    def start_episodes(self) -> None:
        seed = int(self.rng.integers(2**31))
        seed_global_generators(seed)
        self.obs = self.convert_obs(self.batch.reset(seed=seed)[0])
        require_finite_step(self.obs)
        self.episode_infos = [EpisodeInfo(self.factory.info_keys) for _ in self.obs]

    def restore_episodes(self) -> bool:
        return False  # its envs have no seeds of their own, so their episodes cannot be replayed

    def step_batch(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        result = self.batch.step(action)
        if len(result) != 5:
            raise EnvError(f"step returned {len(result)} values: {API_REMEDY}")
        obs, *numbers, info = result
        message = f"expected {len(action)} rewards and flags: fix the env"
        with translate_errors(message, TypeError, ValueError, to_type=EnvError):
            reward, terminated, truncated = (np.array(x, float).reshape(len(action)) for x in numbers)
        return self.convert_obs(obs), reward, terminated != 0, terminated + truncated != 0, info

    def step_envs(self, action: np.ndarray) -> Transition:
        is_valid = self.episode_lengths >= 0
        next_obs, reward, terminated, done, info = self.step_batch(action)
        reward[~is_valid] = 0
        done &= is_valid
        obs = next_obs.copy()
        final_infos = {}
        if self.mode is AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(done).tolist():
                final_obs, final_infos[index] = get_final_step(info, index, self.info_keys)
                next_obs[index] = self.convert_obs(final_obs, is_batch=False)
        has_info = any(key in info for key in self.info_keys)
        for index in np.flatnonzero(is_valid).tolist() if has_info else final_infos:
            env_info = final_infos[index] if index in final_infos else select_env_info(info, index, self.info_keys)
            self.episode_infos[index].add(env_info)

        is_resetting = np.zeros_like(done)
        if self.mode is AutoresetMode.DISABLED and done.any():
            obs[done] = self.convert_obs(self.batch.reset(options={"reset_mask": done.copy()})[0])[done]
        elif self.mode is AutoresetMode.NEXT_STEP and done.all():  # no env would take a real step, so reset them now
            obs = self.step_batch(action)[0]
        elif self.mode is AutoresetMode.NEXT_STEP:
            is_resetting = done
        require_finite_step(obs)
        require_finite_step(next_obs, reward)

        self.is_active = False
        transition = Transition(self.obs, next_obs, reward, terminated & is_valid, self.episode_lengths)
        self.obs = obs
        self.episode_lengths = self.episode_lengths + 1
        self.episode_returns += reward
        steps = (self.global_step + is_valid.cumsum()).tolist()
        for index in np.flatnonzero(done).tolist():
            scalars = self.episode_infos[index].get_scalars()
            length = int(self.episode_lengths[index])
            self.finished_episodes.append(EpisodeResult(steps[index], self.episode_returns[index], length, scalars))
            self.episode_infos[index] = EpisodeInfo(self.factory.info_keys)
            self.episode_returns[index] = 0
            self.episode_lengths[index] = -1 if is_resetting[index] else 0
        self.global_step = steps[-1]
        return transition
