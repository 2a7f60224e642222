"""Envs in the forms that robotics users have: unregistered, wrapped, batched, with successes and with goals."""

import gymnasium as gym
import numpy as np
import toy_envs
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Plain(toy_envs.Tracking):
    """It is not registered, and ends its own episodes."""

    def __init__(self, length=10):
        super().__init__()
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.step_count += 1
        obs, reward, *_ = super().step(action)
        return obs, reward, False, self.step_count == self.length, {}


class ConstantReward(gym.RewardWrapper):
    def __init__(self, env, value=1):
        super().__init__(env)
        self.value = value

    def reward(self, reward):
        return self.value


def scale_reward(env, factor):
    return gym.wrappers.TransformReward(env, lambda reward: factor * reward)


def make_paying_env(value=2):
    return ConstantReward(Plain(), value)


class Succeeding(Plain):
    """Episodes with an even seed succeed at step `at`. `info` also has the step number."""

    def __init__(self, key="is_success", at=10, omits_failures=False):
        super().__init__()
        self.key = key
        self.at = at
        self.omits_failures = omits_failures

    def reset(self, *, seed=None, options=None):
        self.is_even = seed % 2 == 0
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        success = self.is_even and self.step_count == self.at
        info = {"step": self.step_count, "name": "text"}
        if success or not self.omits_failures:
            info[self.key] = np.float32(success)
        return obs, self.is_even / 10, terminated, truncated, info


class Ramp(gym.Env):
    """The observation is (episode length, step) and the reward is 1. Even lengths terminate, and count as successes."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Box(0, 99, (2,))

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.float32([self.length, 0]), {}

    def step(self, action):
        assert self.step_count < self.length
        self.step_count += 1
        is_last = self.step_count == self.length
        terminated = is_last and self.length % 2 == 0
        info = {"is_success": terminated, "step": self.step_count}
        return np.float32([self.length, self.step_count]), 1.0, terminated, is_last and not terminated, info


def make_ramps(num_envs, mode="NextStep", stride=1):
    constructors = [lambda index=index: Ramp(2 + stride * index) for index in range(num_envs)]
    env = SyncVectorEnv(constructors, copy=False, autoreset_mode=AutoresetMode(mode))
    env.metadata = dict(env.metadata)
    return env


gym.register("Ramps-v0", vector_entry_point=make_ramps)


class GoalPoint(gym.Env):
    """A point in `size` dimensions must end within 0.15 of a goal. Random actions almost never get that close."""

    def __init__(self, size=6, terminates=False, is_vectorized=True):
        box = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.observation_space = spaces.Dict(observation=box, achieved_goal=box, desired_goal=box)
        self.action_space = spaces.Box(-1, 1, (size,))
        self.terminates = terminates
        self.axis = -1 if is_vectorized else None

    def observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.float32(np.linalg.norm(achieved_goal - desired_goal, axis=self.axis) > 0.15)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return self.terminates and self.compute_reward(achieved_goal, desired_goal, info) == 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.5, 0.5, (2, *self.action_space.shape))
        return self.observe(), {}

    def step(self, action):
        self.position = (self.position + 0.1 * action).clip(-1, 1)
        reward = self.compute_reward(self.position, self.goal, {})
        terminated = self.compute_terminated(self.position, self.goal, {})
        return self.observe(), reward, terminated, False, {"is_success": reward == 0}


gym.register("GoalPoint-v0", GoalPoint, max_episode_steps=25)


class GoalClock(gym.Env):
    """The achieved goal is (a number for the episode, step), so a goal tells where it came from."""

    box = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    observation_space = spaces.Dict(achieved_goal=box, desired_goal=box)
    action_space = spaces.Box(-1, 1, (1,))

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": np.array([-1.0, 0.0])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(achieved_goal - desired_goal)[..., 1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([seed % 2**20, 0.0])
        self.length = self.np_random.integers(1, 30)
        return self.observe(), {}

    def step(self, action):
        self.state[1] += 1
        return self.observe(), -self.state[1], False, self.state[1] == self.length, {}
