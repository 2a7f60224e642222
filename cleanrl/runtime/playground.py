"""MuJoCo Playground's envs: constructing them, holding a sharded batch, and one env behind Gymnasium's API."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.envs import CheckedEnv
from cleanrl.runtime.errors import UsageError, require, require_extra
from cleanrl.runtime.jax_backend import Device, get_device_memory
from cleanrl.runtime.memory import require_memory
from cleanrl.runtime.redaction import redact_text
from cleanrl.runtime.state import StateReader, join_key
from cleanrl.runtime.vector_envs import TrainingEnvs


class Simulator(NamedTuple):
    """A Playground env. Its states have the attributes `obs`, `reward` and `done`."""

    reset: Callable[[Array], Any]
    step: Callable[[Any, Any], Any]
    render: Callable[[Any], np.ndarray]
    action_size: int
    time_limit: int
    dt: float


class Episodes(NamedTuple):
    """Each env's current episode."""

    state: Any  # the simulator's
    length: Array
    episodic_return: Array
    discounted_return: Array  # for normalizing rewards
    skipped_steps: Array  # how much earlier than the time limit this episode is truncated


def get_obs(state: Any) -> Array:
    return state.obs["state"] if isinstance(state.obs, dict) else state.obs  # the other entries are privileged


def begin_episodes(simulator: Simulator, keys: Array, stagger: int = 0) -> Episodes:
    """A run's first episodes end `stagger` steps apart. Synchronized envs would all show one phase of the task."""
    zeros = jnp.zeros(len(keys))
    phase_count = max(1, simulator.time_limit // max(1, stagger))
    skipped_steps = jnp.arange(len(keys)) % phase_count * stagger
    return Episodes(jax.vmap(simulator.reset)(keys), zeros.astype(int), zeros, zeros, skipped_steps)


def make_simulator(env_id: str, env_kwargs: dict[str, Any]) -> Simulator:
    with require_extra("playground"):
        from mujoco import mjx
        from mujoco_playground import registry
    similar_ids = ", ".join(difflib.get_close_matches(env_id, registry.ALL_ENVS, cutoff=0))
    require(env_id in registry.ALL_ENVS, f"MuJoCo Playground has no env {env_id}: the nearest are {similar_ids}")
    implementation = env_kwargs.get("impl", "jax")
    require(
        implementation == "jax", f'only "impl": "jax" is supported, not "{implementation}": omit it from --env-kwargs'
    )
    config = registry.get_default_config(env_id)
    put_model = mjx.put_model
    # MJX would put the model on the first device of all, which only process 0 can read.
    mjx.put_model = partial(put_model, device=jax.local_devices()[0])
    try:
        env = registry.load(env_id, config, {"impl": "jax"} | env_kwargs)
        jax.eval_shape(env.reset, jax.random.PRNGKey(0))
    except Exception as error:  # an unknown override, a feature that only Warp has, or a failed download of the robots
        message = f"MuJoCo Playground cannot load {env_id} on its jax implementation: {type(error).__name__}: {error}"
        raise UsageError(redact_text(message, env_kwargs)) from None
    finally:
        mjx.put_model = put_model
    require(config.action_repeat == 1, "action_repeat is not supported: raise ctrl_dt in --env-kwargs instead")
    return Simulator(env.reset, env.step, env.render, env.action_size, config.episode_length, env.dt)


class PlaygroundEnv(gym.Env):
    """One env, for evaluation and video. A non-finite value terminates the episode, as it does in training."""

    def __init__(self, env_id: str, simulator: Simulator) -> None:
        self.simulator = simulator
        self.reset_simulator = jax.jit(simulator.reset)
        self.step_simulator = jax.jit(simulator.step)
        obs = jax.eval_shape(simulator.reset, jax.random.PRNGKey(0)).obs
        self.has_dict_obs = isinstance(obs, dict)
        require(not self.has_dict_obs or "state" in obs, "pixel observations are not supported")
        box = gym.spaces.Box(-np.inf, np.inf, (obs["state"] if self.has_dict_obs else obs).shape)
        self.observation_space = gym.spaces.Dict(state=box) if self.has_dict_obs else box
        self.action_space = gym.spaces.Box(-1, 1, (simulator.action_size,))
        self.spec = EnvSpec(env_id, max_episode_steps=simulator.time_limit)
        self.metadata = {"render_fps": 1 / simulator.dt}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.state = self.reset_simulator(jax.random.PRNGKey(seed or 0))
        self.step_count = 0
        return self.state.obs, {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state = self.step_simulator(self.state, action)
        if not (np.isfinite(np.asarray(get_obs(state))).all() and np.isfinite(state.reward)):
            return self.state.obs, 0.0, True, False, {}
        self.state = state
        self.step_count += 1
        return state.obs, float(state.reward), bool(state.done), self.step_count >= self.simulator.time_limit, {}

    def render(self) -> Any:
        return self.simulator.render(self.state)


@dataclass(frozen=True)
class PlaygroundFactory(EnvFactory):
    def make_gymnasium_env(self, **overrides: Any) -> gym.Env:
        return self.apply_wrappers(PlaygroundEnv(self.env_id, make_simulator(self.env_id, self.env_kwargs)))


class ShardedEnvs(TrainingEnvs):
    """The host's view of the envs, which are sharded over the devices."""

    state_names = ("global_step", "simulator_state")
    episodes: Episodes

    def __init__(
        self, env_id: str, simulator: Simulator, num_envs: int, num_steps: int, rng: np.random.Generator, device: Device
    ) -> None:
        super().__init__()
        self.simulator = simulator
        self.num_envs = num_envs
        self.rng = rng
        self.mesh = Mesh(jax.devices(device.platform), ("envs",))
        self.sharding = NamedSharding(self.mesh, PartitionSpec("envs"))
        self.evaluation_env = CheckedEnv(PlaygroundEnv(env_id, simulator), env_id)
        self.description = self.evaluation_env.get_description()
        self.obs = np.zeros((1, self.obs_size))
        self.simulator_state = np.zeros(0, np.uint8)
        state_bytes = sum(
            4 * leaf.size for leaf in jax.tree.leaves(jax.eval_shape(simulator.reset, jax.random.PRNGKey(0)))
        )
        bytes_per_env = state_bytes + 16 * num_steps * (self.obs_size + self.action_size)
        require_memory(
            bytes_per_env * num_envs // self.mesh.size, get_device_memory(device), "--num-envs or --num-steps"
        )
        self.begin_staggered = jax.jit(
            partial(begin_episodes, simulator, stagger=num_steps), out_shardings=self.sharding
        )

    def start_episodes(self) -> None:
        keys = jax.random.split(jax.random.PRNGKey(self.rng.integers(2**31)), self.num_envs)
        self.episodes = self.begin_staggered(np.asarray(keys))

    def gather_simulator_state(self) -> None:
        """Fetch every env's state as bytes, for the checkpoint. All processes must call this together."""
        leaves = jax.tree.leaves(multihost_utils.process_allgather(self.episodes, tiled=True))
        self.simulator_state = np.frombuffer(b"".join(leaf.tobytes() for leaf in leaves), np.uint8)

    def load_state(self, prefix: str, reader: StateReader) -> None:
        self.global_step = reader.read(join_key(prefix, "global_step")).item()
        self.simulator_state = reader.read(join_key(prefix, "simulator_state"))

    def restore_episodes(self) -> bool:
        keys = jax.ShapeDtypeStruct((self.num_envs, 2), np.uint32)
        leaves, structure = jax.tree.flatten(jax.eval_shape(self.begin_staggered, keys))
        offsets = np.cumsum([leaf.size * leaf.dtype.itemsize for leaf in leaves])
        if offsets[-1] != len(self.simulator_state):  # another version of the simulator
            return False
        for index, data in enumerate(np.split(self.simulator_state, offsets[:-1])):
            array = np.frombuffer(data.tobytes(), leaves[index].dtype).reshape(leaves[index].shape)
            leaves[index] = jax.make_array_from_callback(array.shape, self.sharding, array.__getitem__, array.dtype)
        self.episodes = jax.tree.unflatten(structure, leaves)
        return True
