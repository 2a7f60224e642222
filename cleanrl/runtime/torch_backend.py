"""What the PyTorch scripts share: the device, the agent's base class, the replay buffer and the update call."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from cleanrl.runtime.args import GymnasiumArgs, OffPolicyArgs
from cleanrl.runtime.errors import require
from cleanrl.runtime.memory import get_available_memory
from cleanrl.runtime.policy import ActorArrays
from cleanrl.runtime.replay import ReplayStorage
from cleanrl.runtime.run import FINITENESS_METRIC
from cleanrl.runtime.state import StateDict, Stateful, StateReader, join_key, load_value, save_value
from cleanrl.runtime.torch_state import load_default_generators, save_default_generators

type Metrics = dict[str, Tensor]  # scalars
GRAPH_WARMUP_CALLS = 3


@dataclass(kw_only=True)
class TorchArgs(GymnasiumArgs):
    torch_deterministic: bool = True  # on a GPU, use only deterministic algorithms
    cudagraphs: bool = False  # on a GPU, replay each update as one CUDA graph


@contextmanager
def share_cores() -> Iterator[None]:
    """Keep idle OpenMP threads from spinning while another program competes for the cores.

    GNU OpenMP stops spinning while it has more threads than cores, so a watcher holds a second, idle team for as long
    as this process keeps being preempted. Dropping to one thread would work too, but would change the rounding.
    """
    has_ended = threading.Event()

    def wait_until(is_contended: bool) -> None:
        while True:
            switch_count = psutil.Process().num_ctx_switches().involuntary
            if has_ended.wait(0.25):
                return
            if (psutil.Process().num_ctx_switches().involuntary - switch_count > 15) == is_contended:
                return

    def hold_idle_team() -> None:
        torch.ones(2**20)  # starts the team, which ends when this thread does
        wait_until(is_contended=False)

    def watch_contention() -> None:
        wait_until(is_contended=True)
        while not has_ended.is_set():
            holder = threading.Thread(target=hold_idle_team)
            holder.start()
            holder.join()
            wait_until(is_contended=True)

    watcher = threading.Thread(target=watch_contention)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


@contextmanager
def use_device(args: TorchArgs, single_thread: bool = False) -> Iterator[torch.device]:
    """Select the device and seed torch. Process-wide settings are restored on exit."""
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    require(device.type == "cuda" or not args.cudagraphs, "--cudagraphs needs a CUDA GPU: pass --no-cudagraphs")
    torch.manual_seed(args.seed)
    with ExitStack() as stack:
        stack.callback(torch.set_flush_denormal, (torch.tensor(1e-37) * 1e-3).item() == 0)
        torch.set_flush_denormal(True)  # Adam's moments for dead units decay into denormals, which are slow
        if device.type == "cuda":
            stack.enter_context(use_deterministic_algorithms(args.torch_deterministic))
        if single_thread or device.type == "cuda":
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        elif torch.get_num_threads() > 1:
            stack.enter_context(share_cores())
        yield device


@contextmanager
def use_deterministic_algorithms(is_enabled: bool) -> Iterator[None]:
    """torch.use_deterministic_algorithms, without its import of the compiler."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled_memory = torch._C._get_deterministic_fill_uninitialized_memory()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch._C._set_deterministic_algorithms(is_enabled, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_enabled, warn_only=warned_only)
        torch._C._set_deterministic_fill_uninitialized_memory(filled_memory)


def list_tensors(module: nn.Module, registry: str) -> list[Tensor]:
    """A module's `_parameters` or `_buffers`, recursively. It is five times as fast as `parameters()`."""
    tensors = [tensor for tensor in getattr(module, registry).values() if tensor is not None]
    for child in module._modules.values():
        if child is not None:
            tensors += list_tensors(child, registry)
    return list({id(tensor): tensor for tensor in tensors}.values()) if len(tensors) > 2 else tensors


def make_target[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    return copy.deepcopy(module).requires_grad_(False).eval()


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float | Tensor) -> None:
    """target = (1 - tau) * target + tau * source. Buffers, such as BatchNorm's statistics, are copied."""
    parameters = list_tensors(target, "_parameters")
    weight: Any = [tau] * len(parameters) if isinstance(tau, Tensor) else tau
    torch._foreach_lerp_(parameters, list_tensors(source, "_parameters"), weight)
    for target_buffer, buffer in zip(list_tensors(target, "_buffers"), list_tensors(source, "_buffers"), strict=True):
        target_buffer.copy_(buffer)


@contextmanager
def freeze(module: nn.Module) -> Iterator[None]:
    """A loss computed in this context backpropagates through `module` without computing its weights' gradients."""
    parameters = [parameter for parameter in list_tensors(module, "_parameters") if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad = True


@contextmanager
def evaluation_mode(*modules: nn.Module) -> Iterator[None]:
    """Disable dropout, and make BatchNorm use its running statistics."""
    modes = {layer: layer.training for module in modules for layer in module.modules()}
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for layer, is_training in modes.items():
            layer.training = is_training


class HostCopy:
    """A module's twin on the CPU, in evaluation mode and without gradients.

    It shares a CPU module's memory, unless it lags. Otherwise its tensors are views of one buffer, so that a refresh is
    one transfer.
    """

    def __init__(self) -> None:
        self.module: Any = None
        self.is_stale = True
        self.is_lagged = False  # with --overlap: it holds the weights from before the latest round
        self.source_layout: object = None
        self.transfer_done: torch.cuda.Event | None = None

    def rebuild(self, source: nn.Module, tensors: list[Tensor], is_shared: bool) -> None:
        host_tensors = [tensor.detach() for tensor in tensors]
        if not is_shared:
            sizes = [tensor.nbytes for tensor in tensors]
            self.buffer = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=tensors[0].is_cuda)
            parts = zip(self.buffer.split(sizes), tensors, strict=True)
            host_tensors = [part.view(tensor.dtype).view(tensor.shape) for part, tensor in parts]
        memo: dict[int, Any] = {}  # what deepcopy uses in place of each tensor
        for tensor, host_tensor in zip(tensors, host_tensors, strict=True):
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(host_tensor, requires_grad=False) if is_parameter else host_tensor
        self.module = copy.deepcopy(source, memo).eval()

    def start_refresh(self, source: nn.Module) -> None:
        """On a GPU, this queues the transfer behind the work that is already queued."""
        tensors = list_tensors(source, "_parameters") + list_tensors(source, "_buffers")
        tensors.sort(key=Tensor.element_size, reverse=True)  # keeps each view aligned
        is_shared = tensors[0].is_cpu and not self.is_lagged
        layout = is_shared, [tensor.data_ptr() for tensor in tensors]
        if layout != self.source_layout:  # the first call, or a layer has been replaced
            self.source_layout = layout
            self.rebuild(source, tensors, is_shared)
        if not is_shared:
            source_bytes = torch.cat([tensor.detach().reshape(-1).view(torch.uint8) for tensor in tensors])
            self.buffer.copy_(source_bytes, non_blocking=True)
            self.transfer_done = torch.cuda.current_stream().record_event() if source_bytes.is_cuda else None
        self.is_stale = False

    def get_module(self, source: nn.Module) -> Any:
        if self.is_stale:
            self.start_refresh(source)
        if self.transfer_done is not None:
            self.transfer_done.synchronize()
            self.transfer_done = None
        return self.module


def get_module_arrays(module: nn.Module) -> ActorArrays:
    linears = [layer for layer in module.modules() if isinstance(layer, nn.Linear) and layer.bias is not None]
    layers = [(layer.weight.numpy(force=True), layer.bias.numpy(force=True)) for layer in linears]
    own_tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return ActorArrays(layers, {name: tensor.numpy(force=True) for name, tensor in own_tensors})


class Agent(Stateful):
    """The base of a script's agent. It provides the actor's host copy, and saves torch's generators."""

    actor: Any

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.actor_copy = HostCopy()

    def get_acting_module(self) -> nn.Module:
        return self.actor

    def get_evaluated_module(self) -> Any:
        """What `select_action` calls."""
        return self.host_actor

    @property
    def host_actor(self) -> Any:
        """The actor for acting: in evaluation mode, and on the CPU, so that an env step does not call the GPU."""
        return self.actor_copy.get_module(self.get_acting_module())

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        return self.host_actor.scale_action(action)

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def get_actor_arrays(self) -> ActorArrays:
        return get_module_arrays(self.host_actor)

    def get_optimizers(self) -> list[torch.optim.Optimizer]:
        values = tree_leaves([getattr(self, name) for name in self.state_names])
        return [value for value in values if isinstance(value, torch.optim.Optimizer)]

    def save_state(self, prefix: str) -> StateDict:
        state = super().save_state(prefix) | save_default_generators(join_key(prefix, "generators"), self.device)
        if self.actor_copy.is_lagged:
            state |= save_value(self.host_actor, join_key(prefix, "lagged_actor"))
        return state

    def load_state(self, prefix: str, reader: StateReader) -> None:
        super().load_state(prefix, reader)
        load_default_generators(join_key(prefix, "generators"), self.device, reader)
        lagged_key = join_key(prefix, "lagged_actor")
        self.actor_copy.is_stale = True
        self.actor_copy.is_lagged = any(key.startswith(lagged_key) for key in reader.unread_keys)
        if self.actor_copy.is_lagged:
            load_value(self.host_actor, lagged_key, reader)


class Batch(NamedTuple):
    obs: Tensor  # (batch_size, obs_size)
    action: Tensor  # (batch_size, action_size), in the normalized action space
    next_obs: Tensor
    reward: Tensor  # (batch_size,)
    discount: Tensor  # gamma ** n_step, or 0 after a termination


class ReplayBuffer(ReplayStorage):
    constant_names = ("device_size",)

    def __init__(
        self,
        args: OffPolicyArgs,
        obs_size: int,
        action_size: int,
        device: torch.device,
        keeps_one_step_obs: bool = False,
    ) -> None:
        available_memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else get_available_memory()
        super().__init__(args, obs_size, action_size, available_memory, keeps_one_step_obs)
        self.storage = torch.empty(self.storage_shape, device=device)
        self.device_size = torch.zeros((), dtype=torch.int32, device=device)  # len(self), which a CUDA graph can read

    def write(self, indices: np.ndarray, transitions: np.ndarray) -> None:
        device = self.storage.device
        self.device_size = torch.tensor(len(self), device=device)
        if self.storage.is_cpu:  # torch would wake its threads, which then spin on the cores of the env workers
            self.storage.numpy()[indices] = transitions
        else:
            device_indices = torch.tensor(indices, device=device)
            self.insert(device_indices, torch.tensor(transitions, device=device), self.device_size)

    def insert(self, indices: Tensor, transitions: Tensor, size: Tensor) -> None:
        self.storage.scatter_(0, indices.long()[:, None].expand_as(transitions), transitions)
        self.device_size = size

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self.storage[torch.from_numpy(indices)].numpy(force=True)

    def read_storage(self) -> np.ndarray:
        return self.storage[: len(self)].numpy(force=True)

    def sample_indices(self, batch_size: int) -> Tensor:
        return torch.randint(2**62, (batch_size,), device=self.storage.device) % self.device_size

    def sample(self, batch_size: int) -> Batch:
        """A uniform sample, unnormalized. Observations are relative to `obs_origin`."""
        return self.gather(self.sample_indices(batch_size))

    def gather(self, indices: Tensor) -> Batch:
        transitions = self.storage.index_select(0, indices)
        obs, action, next_obs, reward, discount = transitions.split_with_sizes(self.widths, 1)
        return Batch(obs, action, next_obs, reward.squeeze(1), discount.squeeze(1))


class InputBuffer:
    """Moves a tree of NumPy arrays to the device in one transfer, as float32 or int32 tensors at fixed addresses."""

    def __init__(self, example: Any, device: torch.device) -> None:
        leaves, structure = tree_flatten(example)
        sizes = [0 if leaf is None else np.size(leaf) for leaf in leaves]
        self.host_buffer = torch.empty(sum(sizes), pin_memory=device.type == "cuda")
        self.device_buffer = self.host_buffer.to(device)
        self.transfer_done = torch.cuda.Event() if device.type == "cuda" else None

        def split_views(buffer: Tensor) -> list[Tensor | None]:
            views: list[Tensor | None] = []
            for leaf, part in zip(leaves, buffer.split(sizes), strict=True):
                dtype = torch.int32 if np.asarray(leaf).dtype.kind in "iu" else torch.float32
                views.append(None if leaf is None else part.view(dtype).view(np.shape(leaf)))
            return views

        self.host_views = [None if view is None else view.numpy() for view in split_views(self.host_buffer)]
        self.tensors = tree_unflatten(split_views(self.device_buffer), structure)

    def load(self, inputs: Any) -> None:
        if self.transfer_done is not None:
            self.transfer_done.synchronize()  # the previous transfer reads host_buffer until then
        for view, leaf in zip(self.host_views, tree_leaves(inputs), strict=True):
            if view is not None:
                view[...] = leaf
        if self.device_buffer is not self.host_buffer:
            self.device_buffer.copy_(self.host_buffer, non_blocking=True)
        if self.transfer_done is not None:
            self.transfer_done.record()


class DeviceUpdate:
    """Calls `agent.update` on the device, with one transfer and no read. With --cudagraphs it is one CUDA graph.

    With a replay buffer, the call first inserts the staged transitions, and `update` gets the buffer as well.
    """

    def __init__(self, args: TorchArgs, agent: Any, replay_buffer: ReplayBuffer | None = None) -> None:
        self.args = args
        self.agent = agent
        self.replay_buffer = replay_buffer
        self.optimizers = agent.get_optimizers()
        self.initial_lrs = [float(group["lr"]) for group in self.get_param_groups()]
        self.inputs: InputBuffer | None = None
        self.finiteness = torch.zeros((), device=agent.device)
        self.call_count = 0

    def get_param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def __call__(self, lr_fraction: float, *inputs: Any) -> Metrics:
        """`inputs` are NumPy arrays of constant shapes, or None. The metrics are valid until the next call."""
        staged = None if self.replay_buffer is None else self.replay_buffer.take_staged()
        if self.inputs is None:
            self.inputs = InputBuffer((staged, inputs), self.agent.device)
            if self.args.cudagraphs:
                self.make_optimizers_capturable()
        self.inputs.load((staged, inputs))
        if self.args.anneal_lr:
            for group, initial_lr in zip(self.get_param_groups(), self.initial_lrs, strict=True):
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(initial_lr * lr_fraction)
                else:
                    group["lr"] = initial_lr * lr_fraction
        if self.replay_buffer is not None and self.replay_buffer.args.overlap:
            self.agent.actor_copy.is_lagged = True
            # Queued before this round, so that acting need not wait for it.
            self.agent.actor_copy.start_refresh(self.agent.get_acting_module())
        else:
            self.agent.actor_copy.is_stale = True
        self.call_count += 1
        return self.run_graph(*self.inputs.tensors) if self.args.cudagraphs else self.run_update(*self.inputs.tensors)

    def run_update(self, staged: tuple[Tensor, Tensor, Tensor], inputs: tuple[Any, ...]) -> Metrics:
        if self.replay_buffer is not None:
            self.replay_buffer.insert(*staged)
            inputs = (self.replay_buffer, *inputs)
        metrics = {name: value.detach() for name, value in self.agent.update(*inputs).items()}
        for name, value in metrics.items():
            if name.endswith("loss"):
                self.finiteness += value - value  # 0, or NaN for a non-finite value
        return metrics | {FINITENESS_METRIC: self.finiteness}

    def make_optimizers_capturable(self) -> None:
        device = self.agent.device
        for group in self.get_param_groups():
            if "capturable" in group:
                group["capturable"] = True
            if self.args.anneal_lr:
                group["lr"] = torch.tensor(float(group["lr"]), device=device)
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                state.update({name: value.to(device) for name, value in state.items() if isinstance(value, Tensor)})
        self.stream = torch.cuda.Stream()

    def run_graph(self, *tensors: Any) -> Metrics:
        if self.call_count <= GRAPH_WARMUP_CALLS:  # capture requires eager calls on its stream first
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                metrics = self.run_update(*tensors)
            torch.cuda.synchronize()
            return metrics
        if self.call_count == GRAPH_WARMUP_CALLS + 1:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.graph_metrics = self.run_update(*tensors)
        self.graph.replay()
        return self.graph_metrics
