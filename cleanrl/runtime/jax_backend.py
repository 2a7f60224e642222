"""What the JAX scripts share: the device, the agent's base class, the replay buffer and the update call."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from jax import Array
from jax.flatten_util import ravel_pytree

from cleanrl.runtime.args import OffPolicyArgs, RunArgs
from cleanrl.runtime.memory import get_available_memory
from cleanrl.runtime.policy import ActorArrays, Layers
from cleanrl.runtime.replay import ReplayStorage
from cleanrl.runtime.run import FINITENESS_METRIC
from cleanrl.runtime.state import StateDict, Stateful, StateReader, join_key, load_value, save_value

type Params = optax.Params
type Metrics = dict[str, Array]
type Device = Any  # jax.Device is not a static type


@contextmanager
def use_device(args: RunArgs) -> Iterator[Device]:
    """Select the default device, and compute in float32. On a GPU, JAX's default precision is TF32."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several runs can share a GPU
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each action is needed at once; read only at start-up
    device = jax.local_devices(backend=None if args.cuda else "cpu")[0]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        yield device


def get_device_memory(device: Device) -> int:
    return get_available_memory() if device.platform == "cpu" else device.memory_stats()["bytes_limit"]


def is_key(value: object) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def copy_to_device[TreeT](tree: TreeT, device: Device) -> TreeT:
    """A copy with a separate buffer for each leaf, as donation requires."""

    def copy_leaf(leaf: Any) -> Array:
        if is_key(leaf):
            return jax.random.wrap_key_data(copy_leaf(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
        return jax.device_put(np.array(leaf), device)

    return jax.tree.map(copy_leaf, tree)


@save_value.register(Array)
def save_jax_array(value: Array, key: str) -> StateDict:
    return save_value(np.asarray(jax.random.key_data(value) if is_key(value) else value), key)


@load_value.register(Array)
def load_jax_array(value: Array, key: str, reader: StateReader) -> Array:
    if is_key(value):
        key_data = load_jax_array(jax.random.key_data(value), key, reader)
        return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(value))
    return copy_to_device(reader.read(key, np.asarray(value)), value.sharding)  # type: ignore[return-value]


def get_named_leaves(tree: object) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


@save_value.register(flax.struct.PyTreeNode)
def save_pytree(value: object, key: str) -> StateDict:
    return save_value(get_named_leaves(value), key)


@load_value.register(flax.struct.PyTreeNode)
def load_pytree(value: object, key: str, reader: StateReader) -> object:
    leaves = [load_value(leaf, join_key(key, name), reader) for name, leaf in get_named_leaves(value).items()]
    return jax.tree.unflatten(jax.tree.structure(value), leaves)


class TrainState(train_state.TrainState):
    """Flax's TrainState, whose updates are scaled by `lr_fraction`. That anneals any Optax chain."""

    params: Any  # any pytree, such as a list of two critics' parameters
    lr_fraction: Array | np.float32 = np.float32(1)

    def apply_gradients(self, *, grads: Params, **changes: Any) -> Self:
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params)
        params = optax.apply_updates(self.params, optax.tree.scale(self.lr_fraction, updates))
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **changes)


def set_lr_fraction[TreeT](tree: TreeT, lr_fraction: Array) -> TreeT:
    """Set it in every TrainState of `tree`."""

    def is_train_state(node: object) -> bool:
        return isinstance(node, TrainState)

    def replace_fraction(node: Any) -> Any:
        return node.replace(lr_fraction=lr_fraction) if is_train_state(node) else node

    return jax.tree.map(replace_fraction, tree, is_leaf=is_train_state)


def make_dense(input_size: int, output_size: int) -> nn.Dense:
    """nn.Dense with PyTorch's initialization: weights and biases are uniform within 1 / sqrt(input_size)."""
    uniform = partial(jax.random.uniform, minval=-(input_size**-0.5), maxval=input_size**-0.5)
    return nn.Dense(output_size, kernel_init=uniform, bias_init=uniform)


@jax.custom_jvp
def apply_elu(x: Array) -> Array:
    """nn.elu, with its derivative taken from its output. That saves an exponential, which is slow on a CPU."""
    return jnp.where(x > 0, x, jnp.exp(x) - 1)


@apply_elu.defjvp
def differentiate_elu(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = apply_elu(*primals)
    return y, tangents[0] * jnp.minimum(y + 1, 1)


def scan_updates[StateT](
    update: Callable[[StateT, Any], tuple[StateT, Metrics]], state: StateT, inputs: Any
) -> tuple[StateT, Metrics]:
    """A compiled `for item in inputs: state, metrics = update(state, item)`."""
    state, metrics = jax.lax.scan(update, state, inputs, unroll=2)
    return state, jax.tree.map(lambda values: values[-1], metrics)


def get_dense_layers(params: Any) -> Layers:
    arrays = {name: np.asarray(leaf) for name, leaf in get_named_leaves(params["params"]).items()}
    names = itertools.takewhile(lambda name: f"{name}/bias" in arrays, map("Dense_{}".format, itertools.count()))
    return [(arrays[f"{name}/kernel"].T, arrays[f"{name}/bias"]) for name in names]


class Agent(Stateful):
    """The base of a script's agent. Its methods are pure functions of `state`, which DeviceUpdate replaces."""

    constant_names: ClassVar[tuple[str, ...]] = ("host_copy", "flat_actor", "lagged_actor")
    actor: Any
    state: Any

    def __init__(self, device: Device) -> None:
        self.device = device
        self.host_copy: tuple[object, object] = (None, None)  # its source, and the copy
        # The actor's parameters as one vector, so that they reach the host in one transfer.
        self.flat_actor: Array | None = None  # after the latest round
        self.lagged_actor: Array | None = None  # with --overlap: before it

    def replace_state(self, state: Any) -> None:
        """For a change outside DeviceUpdate."""
        self.state = state
        self.flat_actor = None

    def get_actor_params(self) -> Params:
        return self.state.actor.params

    @property
    def host_actor_params(self) -> Any:
        """The actor's parameters on the CPU, so that an env step does not call the GPU."""
        params = self.get_actor_params()
        if self.lagged_actor is None and getattr(self.device, "platform", None) == "cpu":
            return params
        flat_actor = self.flat_actor if self.lagged_actor is None else self.lagged_actor
        source = params if flat_actor is None else flat_actor
        if self.host_copy[0] is not source:
            on_host = jax.device_put(jax.device_get(source), jax.local_devices(backend="cpu")[0])
            self.host_copy = source, on_host if flat_actor is None else self.unflatten_actor(on_host)
        return self.host_copy[1]

    @cached_property
    def unflatten_actor(self) -> Callable[[Array], Params]:
        return jax.jit(ravel_pytree(self.get_actor_params())[1])

    def save_state(self, prefix: str) -> StateDict:
        return super().save_state(prefix) | save_value({"lagged_actor": self.lagged_actor}, prefix)

    def load_state(self, prefix: str, reader: StateReader) -> None:
        super().load_state(prefix, reader)
        lagged_key = join_key(prefix, "lagged_actor")
        self.flat_actor = None
        self.lagged_actor = jnp.asarray(reader.read(lagged_key)) if lagged_key in reader.unread_keys else None

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self.actor.scale_action(action)

    def get_actor_arrays(self) -> ActorArrays:
        params = self.host_actor_params
        others = {name: np.asarray(leaf) for name, leaf in params["params"].items() if isinstance(leaf, Array)}
        others |= {"action_scale": self.actor.action_scale, "action_bias": self.actor.action_bias}
        return ActorArrays(get_dense_layers(params), others)


class Batch(NamedTuple):
    obs: Array  # (..., obs_size)
    action: Array  # (..., action_size), in the normalized action space
    next_obs: Array
    reward: Array
    discount: Array  # gamma ** n_step, or 0 after a termination


class ReplaySampler(NamedTuple):
    """The replay buffer inside a compiled update. Batches are unnormalized, with observations less `obs_origin`."""

    storage: Array
    size: Array
    widths: list[int]

    def gather(self, indices: Array) -> Batch:
        obs, action, next_obs, reward, discount = jax.lax.split(self.storage[indices], self.widths, indices.ndim)
        return Batch(obs, action, next_obs, reward.squeeze(-1), discount.squeeze(-1))

    def sample(self, key: Array, shape: tuple[int, ...]) -> Batch:
        return self.gather(jax.random.randint(key, shape, 0, self.size))


def insert_transitions(storage: Array, indices: Array, transitions: Array) -> Array:
    return storage.at[indices].set(transitions)


class ReplayBuffer(ReplayStorage):
    def __init__(
        self, args: OffPolicyArgs, obs_size: int, action_size: int, device: Device, keeps_one_step_obs: bool = False
    ) -> None:
        super().__init__(args, obs_size, action_size, get_device_memory(device), keeps_one_step_obs)
        self.storage = jnp.zeros(self.storage_shape, device=device)
        self.insert_in_place = jax.jit(insert_transitions, donate_argnums=0)

    def write(self, indices: np.ndarray, transitions: np.ndarray) -> None:
        # Copies, because JAX can read its arguments after the call returns, and the staged arrays are reused.
        self.storage = self.insert_in_place(self.storage, indices.copy(), transitions.copy())

    def read(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self.storage[indices])

    def read_storage(self) -> np.ndarray:
        return np.asarray(self.storage)


def pack_arrays(tree: object) -> tuple[np.ndarray, tuple[Any, ...]]:
    """A tree of arrays as one buffer of 32-bit words, and the layout that `unpack_arrays` needs."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [np.asarray(leaf) for leaf in leaves]
    arrays = [array.astype(np.int32 if array.dtype.kind in "iu" else np.float32, copy=False) for array in arrays]
    layout = structure, tuple((array.shape, array.dtype) for array in arrays)
    return np.concatenate([array.ravel().view(np.int32) for array in arrays]), layout


def unpack_arrays(buffer: Array, layout: tuple[Any, ...]) -> Any:
    structure, specs = layout
    parts = jax.lax.split(buffer, [math.prod(shape) for shape, _ in specs])
    leaves = [part.view(dtype).reshape(shape) for part, (shape, dtype) in zip(parts, specs, strict=True)]
    return jax.tree.unflatten(structure, leaves)


class DeviceUpdate:
    """Calls `agent.update` as one compiled function that reuses the state's memory, with one transfer and no read.

    With a replay buffer, the call first inserts the staged transitions, and `update` gets a ReplaySampler as well.
    """

    def __init__(self, args: RunArgs, agent: Any, replay_buffer: ReplayBuffer | None = None) -> None:
        self.args = args
        self.agent = agent
        self.replay_buffer = replay_buffer
        self.overlaps = replay_buffer is not None and replay_buffer.args.overlap
        self.finiteness = copy_to_device(np.float32(0), agent.device)
        self.compiled_update = jax.jit(self.run_update, donate_argnums=(0, 1), static_argnums=4)

    def __call__(self, lr_fraction: float, *inputs: Any) -> Metrics:
        """`inputs` are NumPy arrays of constant shapes, or None."""
        replay_buffer = self.replay_buffer
        staged = None if replay_buffer is None else replay_buffer.take_staged()
        storage = None if replay_buffer is None else replay_buffer.storage
        buffer, layout = pack_arrays((float(lr_fraction), staged, inputs))
        agent = self.agent
        if self.overlaps:
            has_flat_actor = agent.flat_actor is not None
            agent.lagged_actor = agent.flat_actor if has_flat_actor else ravel_pytree(agent.get_actor_params())[0]
        outputs = self.compiled_update(agent.state, storage, self.finiteness, buffer, layout)
        agent.state, agent.flat_actor, storage, metrics = outputs
        if agent.flat_actor is not None:
            agent.flat_actor.copy_to_host_async()
        if replay_buffer is not None:
            replay_buffer.storage = storage
        self.finiteness = metrics[FINITENESS_METRIC]
        return metrics

    def run_update(
        self, state: Any, storage: Array, finiteness: Array, buffer: Array, layout: tuple[Any, ...]
    ) -> tuple[Any, Array | None, Array, Metrics]:
        lr_fraction, staged, inputs = unpack_arrays(buffer, layout)
        if self.args.anneal_lr:
            state = set_lr_fraction(state, lr_fraction)
        if self.replay_buffer is not None:
            indices, transitions, size = staged
            storage = insert_transitions(storage, indices, transitions)
            inputs = (ReplaySampler(storage, size, self.replay_buffer.widths), *inputs)
        state, metrics = self.agent.update(state, *inputs)
        are_finite = jnp.array([jnp.isfinite(value) for name, value in metrics.items() if name.endswith("loss")])
        metrics = metrics | {FINITENESS_METRIC: jnp.where(are_finite.all(), finiteness, jnp.nan)}
        updated_agent = copy.copy(self.agent)
        updated_agent.state = state
        needs_copy = self.overlaps or self.agent.device.platform != "cpu"
        return state, ravel_pytree(updated_agent.get_actor_params())[0] if needs_copy else None, storage, metrics
