"""The contract that every env is held to in training, evaluation and the tools."""

import inspect
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from cleanrl.runtime.episode_info import EpisodeInfo, convert_scalar
from cleanrl.runtime.errors import EnvError, UsageError, require
from cleanrl.runtime.generators import get_global_generator_state, seed_global_generators, set_global_generator_state
from cleanrl.runtime.observations import ObsComponent, flatten_observation, get_flat_size

UNBOUNDED_RANGE = 1e10  # MuJoCo and dm_control give an unlimited actuator the bounds -1e10 and 1e10
API_REMEDY = "use Gymnasium's API: reset(seed, options) -> (obs, info) and step(action) -> 5 values"


class EnvDescription(NamedTuple):
    """An env's spaces and metadata, copied when it is constructed."""

    obs_components: list[ObsComponent]
    obs_dtype: str  # float32 if that represents every value of the observation space, and otherwise float64
    action_shape: tuple[int, ...]
    action_dtype: np.dtype
    low: np.ndarray  # the action bounds, flat and in float64
    high: np.ndarray
    time_limit: int | None
    frames_per_second: float

    @property
    def obs_size(self) -> int:
        return get_flat_size(self.obs_components)

    def find_goal_columns(self) -> tuple[slice, slice]:
        """Where `achieved_goal` and `desired_goal` are in a flat observation."""
        columns = {}
        shapes = {}
        start = 0
        for component in self.obs_components:
            name = str(component["path"])
            columns[name] = slice(start, start + get_flat_size([component]))
            shapes[name] = None if "one_hot" in component else component["shape"]
            start = columns[name].stop
        achieved = str(["achieved_goal"])
        desired = str(["desired_goal"])
        has_goals = shapes.get(achieved) is not None and shapes[achieved] == shapes.get(desired)
        problem = "the observation must be a Dict whose achieved_goal and desired_goal are arrays of one shape"
        require(has_goals, f"{problem}: choose a goal-conditioned env, or use plain SAC")
        return columns[achieved], columns[desired]

    def clip_action(self, action: np.ndarray) -> np.ndarray:
        """A batch of flat actions within the bounds, in the env's shape and dtype."""
        action = np.minimum(np.maximum(action, self.low), self.high)
        return action.astype(self.action_dtype).reshape(len(action), *self.action_shape)

    def spaces_to_json(self) -> dict[str, Any]:
        action_space = {"shape": list(self.action_shape), "dtype": str(self.action_dtype)}
        action_space |= {"low": self.low.tolist(), "high": self.high.tolist()}
        return {"observation": self.obs_components, "action": action_space}


def iterate_leaf_spaces(space: gym.Space, path: list[str | int]) -> Iterator[tuple[list[str | int], gym.Space]]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from iterate_leaf_spaces(subspace, [*path, key])
    else:
        yield path, space


def describe_leaf_space(path: list[str | int], space: gym.Space) -> ObsComponent:
    if space.shape is None:
        raise UsageError(f"the observation space {space} is not numeric: wrap the env to make it a Box")
    component = ObsComponent(path=path, shape=list(space.shape))
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        component["one_hot"] = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec).tolist()
        component["start"] = np.ravel(space.start).tolist()
    return component


def describe_env(env: gym.Env, env_id: str) -> EnvDescription:
    action_space = env.action_space
    if not isinstance(action_space, gym.spaces.Box) or not np.issubdtype(action_space.dtype, np.floating):
        raise UsageError(f"{env_id} has the action space {action_space}: choose an env with a Box of floats")
    leaves = list(iterate_leaf_spaces(env.observation_space, []))
    components = [describe_leaf_space(path, space) for path, space in leaves]
    box_dtypes = [space.dtype for _, space in leaves if isinstance(space, gym.spaces.Box)]
    frames_per_second = env.metadata.get("render_fps") or 30
    if type(env.unwrapped).__module__.startswith("shimmy.dm_control"):  # its render_fps is the step in milliseconds
        frames_per_second = 1 / env.get_wrapper_attr("dt")
    return EnvDescription(
        obs_components=components,
        obs_dtype="float32" if all(np.can_cast(dtype, np.float32) for dtype in box_dtypes) else "float64",
        action_shape=action_space.shape,
        action_dtype=np.dtype(action_space.dtype),
        low=action_space.low.ravel().astype(float),
        high=action_space.high.ravel().astype(float),
        time_limit=env.spec.max_episode_steps if env.spec else None,
        frames_per_second=frames_per_second,
    )


def require_bounded_actions(description: EnvDescription, env_id: str) -> None:
    dimensions = np.flatnonzero(~(description.high - description.low < UNBOUNDED_RANGE)).tolist()
    remedy = "register a wrapped env whose action_space has the actuators' real limits"
    require(not dimensions, f"action dimensions {dimensions} of {env_id} are unbounded (range >= 1e10): {remedy}")


def compute_step_checksum(obs: np.ndarray, reward: float) -> int:
    return zlib.crc32(struct.pack("d", reward), zlib.crc32(obs.data))


def find_env_method(env: gym.Env, name: str) -> Callable[..., Any] | None:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def apply_to_each_goal(method: Callable[..., Any], achieved_goals: np.ndarray, goals: np.ndarray) -> np.ndarray:
    try:
        values = [method(achieved_goal, goal, {}) for achieved_goal, goal in zip(achieved_goals, goals, strict=True)]
    except KeyError as error:
        raise EnvError(f"{method.__name__} reads info[{error}]: make it depend on the goals alone") from None
    return np.array(values, float).reshape(len(goals))


class CheckedEnv:
    """A Gymnasium env that returns flat float64 observations, float rewards and bool flags, or raises EnvError.

    Each reset also seeds the global generators, so an episode depends on its seed alone.
    """

    def __init__(self, env: gym.Env, env_id: str, shares_process: bool = False, info_keys: Sequence[str] = ()) -> None:
        self.env = env
        self.episode_info = EpisodeInfo(info_keys)
        self.description = describe_env(env, env_id)
        reset_parameters = inspect.signature(env.unwrapped.reset).parameters
        if "seed" not in reset_parameters and not any(p.kind is p.VAR_KEYWORD for p in reset_parameters.values()):
            raise EnvError(f"reset of {env_id} takes no seed: {API_REMEDY}")
        # Among other envs, one whose `step` draws from the global generators gets its own copy of their state.
        # That is slow, so it stops after the first step if that step drew nothing.
        self.isolates_generators = shares_process
        self.has_drawn_globally = False
        self.generator_state: list[Any] = []

    def get_description(self) -> EnvDescription:
        return self.description

    def get_episode_scalars(self) -> dict[str, float]:
        return self.episode_info.get_scalars()

    def convert_obs(self, obs: Any) -> np.ndarray:
        try:
            return flatten_observation(obs, self.description.obs_components)
        except UsageError as error:
            raise EnvError(f"{error}: fix the env or its observation_space") from None

    def reset(self, seed: int) -> np.ndarray:
        seed_global_generators(seed)
        self.episode_info = EpisodeInfo(self.episode_info.keys)
        result = self.env.reset(seed=seed)
        if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], dict | None):
            raise EnvError(f"reset did not return (obs, info): {API_REMEDY}")
        if self.isolates_generators:
            self.generator_state = get_global_generator_state()
        return self.convert_obs(result[0])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        """The observation, the reward, `terminated` and `truncated`. The env may overwrite `action`."""
        if self.isolates_generators:
            set_global_generator_state(self.generator_state)
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            if "(expected 5, got 4)" in str(error):  # raised here, or by the first wrapper that unpacks the result
                raise EnvError(f"step returned 4 values: {API_REMEDY}") from None
            raise
        if self.isolates_generators:
            state = get_global_generator_state()
            self.has_drawn_globally |= state != self.generator_state
            self.isolates_generators = self.has_drawn_globally
            self.generator_state = state
        if isinstance(info, dict):
            self.episode_info.add(info)
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated = convert_scalar(terminated, "terminated") != 0
            truncated = convert_scalar(truncated, "truncated") != 0
        return self.convert_obs(obs), convert_scalar(reward, "the reward"), terminated, truncated

    def replay_episode(self, seed: int, actions: np.ndarray, checksums: np.ndarray) -> np.ndarray | None:
        """Repeat a recorded episode, and return its last observation. Returns None at the first difference.

        `checksums` has an entry for the reset and one for each step. A format-1 checkpoint has none, so there
        the reset only has to be reproducible.
        """
        obs = self.reset(seed)
        expected = checksums[0] if len(checksums) else compute_step_checksum(self.reset(seed), 0.0)
        if compute_step_checksum(obs, 0.0) != expected:
            return None
        for index, action in enumerate(actions, 1):
            obs, reward, terminated, truncated = self.step(np.array(action))
            if terminated or truncated or (len(checksums) and compute_step_checksum(obs, reward) != checksums[index]):
                return None
        return obs

    def evaluate_goals(self, achieved_goals: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and `terminated` flags of a batch of goals, from Gymnasium-Robotics' interface."""
        compute_reward = find_env_method(self.env, "compute_reward")
        if compute_reward is None:
            raise UsageError("the env has no compute_reward(achieved_goal, desired_goal, info): use plain SAC")
        [shape] = [item["shape"] for item in self.description.obs_components if item["path"] == ["desired_goal"]]
        achieved_goals = achieved_goals.reshape(-1, *shape)
        goals = goals.reshape(-1, *shape)
        rewards = None
        with suppress(Exception):  # it takes one goal at a time; any other error recurs below
            rewards = np.asarray(compute_reward(achieved_goals, goals, np.full(len(goals), {})), float)
        if rewards is None or rewards.shape != (len(goals),):
            rewards = apply_to_each_goal(compute_reward, achieved_goals, goals)
        compute_terminated = find_env_method(self.env, "compute_terminated")  # seldom vectorized
        if compute_terminated is None:
            return rewards, np.zeros(len(goals), bool)
        return rewards, apply_to_each_goal(compute_terminated, achieved_goals, goals) != 0

    def render(self) -> np.ndarray:
        return np.asarray(self.env.render())

    def close(self) -> None:
        self.env.close()


def require_finite_step(obs: np.ndarray, reward: np.ndarray | float = 0.0) -> None:
    """Networks and storage are float32, so a value beyond its range counts as infinite."""
    for name, value in ("the observation", obs), ("the reward", reward):
        if not np.vdot(value, value) < 3.4e38**2:  # one call, and false for NaN
            raise EnvError(f"{name} is not finite: fix the env")
