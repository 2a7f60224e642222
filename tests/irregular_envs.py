"""Envs that bend Gymnasium's API, or that depend on resources outside themselves."""

import ctypes
import fcntl
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_envs import Tracking


class LooseTypes(Tracking):
    """Tracking, with its results in other containers, or under a space of the wrong dtype."""

    def __init__(self, variant):
        super().__init__()
        self.variant = variant
        if variant == "integer_space":
            self.observation_space = spaces.Box(-1, 1, (1,), np.int8)

    def observe(self):
        obs = super().observe()
        return {"list": obs.tolist(), "scalar": obs[0], "column": obs[None]}.get(self.variant, obs)

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        if self.variant == "array":
            return obs, np.array([reward]), np.array([terminated]), np.array([truncated]), info
        if self.variant == "tuple":
            return obs, (reward,), (terminated,), truncated, info
        if self.variant == "overwrites_action":
            action *= 100
        if self.variant == "ragged_info":
            info = {"waypoints": np.zeros(random.SystemRandom().randint(1, 9))}
        return obs, reward, terminated, truncated, info


class BrokenContract(Tracking):
    def __init__(self, variant):
        super().__init__(constant=0)
        self.variant, self.step_count = variant, 0
        if variant == "reset_without_seed":
            self.reset = self.observe
        if variant == "reset_without_info":
            self.reset = lambda **_: self.observe()

    def step(self, action):
        obs, reward, *flags, info = super().step(action)
        self.step_count += 1
        if self.variant == "four_values":
            return obs, reward, False, info
        if self.step_count == 15:
            obs = {"short": obs[:1], "long": np.zeros(5)}.get(self.variant, obs)
            reward = {"vector_reward": [1, 2], "no_reward": None}.get(self.variant, reward)
        return obs, reward, *flags, info


class GlobalRandomness(Tracking):
    def draw_target(self):
        return random.uniform(-0.5, 0.5) + np.random.uniform(-0.5, 0.5)


class StartsProcess(Tracking):
    def __init__(self):
        super().__init__()
        child = multiprocessing.get_context("spawn").Process(target=os.getpid)
        child.start()
        child.join()
        assert not {"torch", "jax"} & set(sys.modules), "a worker should not import a framework"


class ExclusiveResource(Tracking):
    def __init__(self):
        super().__init__()
        with open("instances.log", "a") as log:
            print("opened", file=log)
        self.descriptor = os.open("instances.log", os.O_RDONLY)
        fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        os.close(self.descriptor)


class SharedSimulator(Tracking):
    """All instances in a process have one target."""

    shared_target = 0.0
    target = property(
        lambda _: SharedSimulator.shared_target, lambda _, x: setattr(SharedSimulator, "shared_target", x)
    )


class LongEpisodes(Tracking):
    def __init__(self, length=None):
        super().__init__()
        self.length, self.obs = length, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.obs, {}

    def step(self, action):
        self.step_count += 1
        return self.obs, 1.0, False, self.step_count == self.length, {}


class Hardware(Tracking):
    """Records each command. After `reproducible_steps` steps of an episode, its sensor has noise of its own."""

    commands = []

    def __init__(self, reproducible_steps):
        super().__init__()
        self.reproducible_steps = reproducible_steps

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return super().reset(seed=seed)

    def draw_target(self):
        return super().draw_target() if self.step_count < self.reproducible_steps else random.SystemRandom().random()

    def step(self, action):
        self.commands.append(action)
        self.step_count += 1
        return super().step(action)


class Curriculum(Tracking):
    """The reward depends on the number of episodes so far, which the observation does not show."""

    episode_count = 0

    def reset(self, *, seed=None, options=None):
        self.episode_count += 1
        return super().reset(seed=seed)

    def compute_reward(self, action):
        return self.episode_count * super().compute_reward(action)


class InjectedFault(Tracking):
    """Fails at the step FAULT_STEP in the way FAULT. Environment variables leave the run's flags unchanged."""

    step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == int(os.environ.get("FAULT_STEP", 0)):
            match os.environ["FAULT"]:
                case "exception":
                    raise ConnectionError("the simulator has disconnected")
                case "sleep" | "native_block" as fault:
                    Path("blocked").touch()
                    if fault == "native_block":  # a deadlock, which no signal interrupts
                        mutex = ctypes.create_string_buffer(64)
                        ctypes.CDLL(None).pthread_mutex_lock(mutex)
                        ctypes.CDLL(None).pthread_mutex_lock(mutex)
                    time.sleep(600)
                case "subprocess":  # Ctrl-C reaches the simulator's process too
                    signal.raise_signal(signal.SIGINT)
                    subprocess.run(["sh", "-c", "kill -INT $$"], check=True)
                case name:
                    signal.raise_signal(getattr(signal, name))
        return super().step(action)


class GeneratedSpaces(gym.Env):
    """Observation and action spaces, dtypes, scales and offsets that are drawn from `seed`."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.distributions = {}
        self.observation_space = self.draw_space(rng, depth=int(rng.integers(3)))
        shape, dtype = [(1,), (3,), (2, 2)][rng.integers(3)], ["float32", "float64"][rng.integers(2)]
        scale = 10.0 ** rng.integers(-3, 4, shape)
        low = scale * rng.normal(size=shape) * (1e6 if dtype == "float64" and rng.random() < 0.5 else 3)
        self.action_space = spaces.Box(low.astype(dtype), (low + scale).astype(dtype), dtype=dtype)

    def draw_space(self, rng, depth):
        if depth:
            children = [self.draw_space(rng, int(rng.integers(depth))) for _ in range(3)]
            return (
                spaces.Tuple(children) if rng.random() < 0.5 else spaces.Dict(list(zip("zay", children, strict=True)))
            )
        kind = rng.integers(8)
        if kind < 3:
            return [spaces.Discrete(3, start=5), spaces.MultiDiscrete([2, 3], start=[-1, 4]), spaces.MultiBinary(2)][
                kind
            ]
        dtype = ["float16", "float32", "float64", "float64", "int32"][kind - 3]
        space = spaces.Box(-np.inf, np.inf, [(), (2,), (2, 2)][rng.integers(3)], dtype)
        scale = {"float16": 1, "int32": 1000}.get(dtype, 10.0 ** rng.integers(-8, 9))
        self.distributions[id(space)] = scale * rng.choice([0, 30, 1e8 if dtype == "float64" else 3]), scale
        return space

    def draw_obs(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.draw_obs(child) for key, child in reversed(space.spaces.items())}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self.draw_obs, space))
        if isinstance(space, spaces.Box):
            return self.np_random.normal(*self.distributions[id(space)], space.shape).astype(space.dtype)
        space.seed(int(self.np_random.integers(1000)))
        return space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw_obs(self.observation_space), {}

    def step(self, action):
        box = self.action_space
        assert box.contains(action)
        reward = -np.square((action - box.low) / (box.high - box.low)).sum()
        return self.draw_obs(self.observation_space), reward, False, False, {}


class SimulatorClient:
    """Its bound method is an entry point that cannot be pickled. The wrapper caches the inner env's spec."""

    def __init__(self):
        self.lock = threading.Lock()

    def make_wrapped_env(self):
        env = gym.wrappers.TransformReward(gym.make("Tracking-v0"), lambda reward: reward + 10)
        assert env.spec.id == "Tracking-v0"
        return gym.wrappers.TimeAwareObservation(env)


TIME_LIMITED = [LooseTypes, BrokenContract, GlobalRandomness, StartsProcess, ExclusiveResource, SharedSimulator]
for env_class in [*TIME_LIMITED, Curriculum, InjectedFault, GeneratedSpaces]:
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=10)
gym.register("LongEpisodes-v0", LongEpisodes)
gym.register("Hardware-v0", Hardware, max_episode_steps=100)
gym.register("WrappedFactory-v0", SimulatorClient().make_wrapped_env)
