"""Tiny envs with known answers. Their ids look like `toy_envs:Target-v0`."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LOW, HIGH = [-1, 0, 10], [1, 5, 14]
OPTIMUM = np.array([0.5, -0.6, 0.2])  # in the normalized action space
actions = []  # every action that a Target env in this process has been given


class Target(gym.Env):
    """Pays most for one action. Observations are noise, and episodes have random lengths."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, low=LOW, high=HIGH, dtype="float32", center=0, spread=1, size=2, ends=0.1, render_mode=None):
        self.action_space = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.center, self.spread, self.ends, self.render_mode, self.steps = center, spread, ends, render_mode, 0

    def observe(self):
        return self.np_random.normal(self.center, self.spread, self.observation_space.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        actions.append(action.copy())
        self.steps += 1
        low, high = self.action_space.low.astype(float), self.action_space.high.astype(float)
        normalized = ((2 * action - low - high) / np.where(high > low, high - low, 1)).ravel()
        reward = -np.square(normalized - np.resize(OPTIMUM, normalized.shape)).sum()
        return self.observe(), reward, bool(self.np_random.random() < self.ends), False, {}

    def render(self):
        return np.roll(np.tri(32, dtype=np.uint8) * 255, self.steps, 0)[..., None].repeat(3, -1)


class Counter(gym.Env):
    """The observation is the step index and the reward is 1."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, reuse=False, terminate_at=None, increment=1):
        self.reuse, self.terminate_at, self.increment, self.obs = reuse, terminate_at, increment, np.zeros(1, "f")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0
        return self.obs if self.reuse else self.obs.copy(), {}

    def step(self, action):
        self.obs += self.increment
        return self.obs if self.reuse else self.obs.copy(), 1.0, bool(self.obs[0] == self.terminate_at), False, {}


class Numbered(Counter):
    """Each instance emits its own number, and pays it once per three steps."""

    numbers = iter(())

    def __init__(self):
        super().__init__(increment=0)
        self.number = next(Numbered.numbers, 99)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + self.number, {}

    def step(self, action):
        return self.obs + self.number, self.number / 3, False, False, {}


class Faulty(Target):
    """Fails on its 50th step."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "init":
            raise TypeError("my own bug")

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.steps == 50:
            if self.fault == "raise":
                raise ZeroDivisionError("my own bug")
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            obs = obs * np.nan if self.fault == "observation" else obs
            reward = {"reward": np.nan, "huge": 1e30, "array": np.array([reward])}.get(self.fault, reward)
        return obs, reward, *rest


class Unrepeatable(Target):
    def observe(self):
        return np.random.default_rng().normal(size=2)


class Nested(Target):
    """Every kind of observation that can be flattened."""

    def __init__(self):
        super().__init__()
        pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
        parts = [("z", spaces.Box(0, 9, (2, 2))), ("pair", pair), ("gears", spaces.MultiDiscrete([2, 3]))]
        self.observation_space = spaces.Dict(parts)

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()


class Unbounded(Target):
    def __init__(self, bound):
        super().__init__(high=[1, float(bound), 14])


gym.register("Target-v0", Target, max_episode_steps=20)
gym.register("Endless-v0", Target, kwargs={"ends": 0})
gym.register("Counter-v0", Counter, max_episode_steps=3)
gym.register("Numbered-v0", Numbered, max_episode_steps=3)
for env in (Faulty, Unrepeatable, Nested, Unbounded):
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=20)


class Tracking(gym.Env):
    """The best action equals the observed target, in any units."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, obs_scale=1, obs_offset=0, reward_scale=1, constant=None):
        self.obs_scale, self.obs_offset, self.reward_scale = obs_scale, obs_offset, reward_scale
        self.constants = [] if constant is None else [constant]
        self.observation_space = spaces.Box(-np.inf, np.inf, (1 + len(self.constants),), np.float64)

    def draw_target(self):
        return self.np_random.uniform(-1, 1)

    def observe(self):
        self.target = self.draw_target()
        return np.array([self.obs_offset + self.obs_scale * self.target, *self.constants])

    def compute_reward(self, action):
        return -self.reward_scale * (float(action[0]) - self.target) ** 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = self.compute_reward(action)
        return self.observe(), reward, False, False, {}


class Authenticated(Target):
    def __init__(self, api_token, credentials=None):
        assert api_token == "hunter2" * 2
        super().__init__()


for env in (Tracking, Authenticated):
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=10)
