"""Envs in worker processes. Workers do not import the training script, and so load no framework."""

import itertools
import math
import multiprocessing
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.env_slice import EnvSlice, ResetResult, StepArrays
from cleanrl.runtime.envs import EnvDescription
from cleanrl.runtime.errors import EnvError, RunError, translate_errors
from cleanrl.runtime.signals import STOP_SIGNALS

CLOSE_TIMEOUT = 5  # seconds
WORKER_POLL_LIMIT = 3e-3  # seconds
PARENT_POLL_LIMIT = 1e-3  # shorter, since the parent shares a core with a worker
STEP_MESSAGE = b"s"  # the request and the response of a step, whose data are in shared memory


class PickledByValue:
    """Unpickles as `value`, which cloudpickle serializes together with any code that it needs from `__main__`."""

    def __init__(self, value: object) -> None:
        self.payload = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        return pickle.loads, (self.payload,)


def serialize_registrations(env_id: str) -> dict[str, bytes]:
    """The registry entries that a worker may lack: that of `env_id`, and those of user code, which it may wrap."""
    registrations = {}
    for name, spec in gym.registry.items():
        entry_point = spec.entry_point
        if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
            entry_point = getattr(sys.modules["__main__"], entry_point.partition(":")[2], entry_point)
        is_user_code = isinstance(entry_point, str) or getattr(entry_point, "__module__", "") == "__main__"
        if is_user_code or env_id in (name, spec.name):
            with suppress(TypeError, pickle.PicklingError):  # the worker then relies on the module in `env_id`
                registrations[name] = cloudpickle.dumps(replace(spec, entry_point=entry_point))
    return registrations


def serialize_error(error: Exception) -> bytes:
    if not isinstance(error, RunError):
        error.add_note("In the worker process:\n" + "".join(traceback.format_exception(error)))
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:  # its constructor has other parameters than its `args`, or it holds a handle
        error = RuntimeError("".join(traceback.format_exception(error)))
    return cloudpickle.dumps((None, error))


class Receiver:
    """Waking a process on an idle core takes longer than a cheap env's step, so a short wait polls instead.

    It polls only if the previous wait was short. Workers therefore sleep through updates, which need their cores.
    """

    def __init__(self, connection: Connection, poll_limit: float) -> None:
        self.connection = connection
        self.poll_limit = poll_limit if sys.platform == "linux" else 0
        self.previous_wait = math.inf

    def receive_bytes(self) -> bytes:
        start = time.perf_counter()
        if self.previous_wait < self.poll_limit:
            poller = select.poll()
            poller.register(self.connection, select.POLLIN)
            while not poller.poll(0) and time.perf_counter() - start < self.poll_limit:
                os.sched_yield()
        message = self.connection.recv_bytes()
        self.previous_wait = time.perf_counter() - start
        return message


class SliceServer:
    """What a worker process holds. The parent calls its methods by name."""

    def __init__(self, factory: EnvFactory, stack: ExitStack) -> None:
        self.factory = factory
        self.stack = stack

    def make_envs(self, env_count: int, renders_first: bool, registrations: dict[str, bytes]) -> tuple[Any, ...]:
        with suppress(Exception):  # this imports the env's module; constructing the env reports a failure
            self.factory.find_spec()
        for name in registrations.keys() - gym.registry.keys():
            with suppress(ImportError):  # an unrelated env whose module is no longer importable
                gym.registry[name] = pickle.loads(registrations[name])
        self.env_slice = EnvSlice(self.factory, env_count, renders_first, self.stack)
        return tuple(self.env_slice.description)  # in a bundle, the classes of `__main__` cannot be pickled by name

    def attach_memory(self, name: str, env_indices: range) -> None:
        self.memory = SharedMemory(name)  # the arrays are valid only while it is referenced
        self.env_slice.arrays = StepArrays.view_buffer(self.memory.buf, self.env_slice.description, env_indices)

    def reset_envs(self, seeds: dict[int, int]) -> list[ResetResult]:
        return self.env_slice.reset_envs(seeds)

    def call_env(self, index: int, method: str, arguments: tuple[object, ...]) -> Any:
        return getattr(self.env_slice.envs[index], method)(*arguments)

    def handle_request(self, request: bytes) -> bytes:
        try:
            if request == STEP_MESSAGE:
                self.env_slice.step_envs()
                return STEP_MESSAGE
            method, arguments = pickle.loads(request)
            return pickle.dumps((getattr(self, method)(*arguments), None))
        except Exception as error:
            return serialize_error(error)


def serve_envs(factory: EnvFactory, connection: Connection) -> None:
    """The worker's main function: answer requests until the parent closes the connection, or exits."""
    for number in STOP_SIGNALS:  # these reach the whole process group, but the parent must save first
        signal.signal(number, lambda *_: None)
    with ExitStack() as stack, suppress(EOFError, OSError):
        server = SliceServer(factory, stack)
        receiver = Receiver(connection, WORKER_POLL_LIMIT)
        while True:
            connection.send_bytes(server.handle_request(receiver.receive_bytes()))


class Worker:
    """The parent's end of a worker process. `send` and `receive` are separate, so that workers run concurrently."""

    def __init__(self, factory: EnvFactory) -> None:
        # A fork of a process with running threads can deadlock. A daemon could not start processes of its own.
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        message = "worker processes need an env_factory that can be pickled: make it a function, without handles"
        with translate_errors(message, TypeError, pickle.PicklingError):
            target: Any = PickledByValue(partial(serve_envs, factory))
        self.process = context.Process(target=target, args=(child_connection,))
        main_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")  # or the worker would import the script
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = main_module
        child_connection.close()
        self.receiver = Receiver(self.connection, PARENT_POLL_LIMIT)

    def send_bytes(self, request: bytes) -> None:
        with suppress(ConnectionError):  # `receive` reports the exit
            self.connection.send_bytes(request)

    def send(self, method: str, *arguments: object) -> None:
        self.send_bytes(pickle.dumps((method, arguments)))

    def receive(self) -> Any:
        try:
            response = self.receiver.receive_bytes()
        except EOFError, ConnectionError:
            self.process.join(CLOSE_TIMEOUT)
            remedy = "run without --async-envs and --eval-frequency to debug the env"
            raise EnvError(f"an env's worker process exited with status {self.process.exitcode}: {remedy}") from None
        result, error = (None, None) if response == STEP_MESSAGE else pickle.loads(response)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self.process.join(CLOSE_TIMEOUT)
        self.process.kill()
        self.process.join()


class WorkerEnv:
    """CheckedEnv's methods, executed on one env of a worker."""

    def __init__(self, worker: Worker, index: int, description: EnvDescription) -> None:
        self.worker = worker
        self.index = index
        self.description = description

    def call(self, method: str, *arguments: object) -> Any:
        self.worker.send("call_env", self.index, method, arguments)
        return self.worker.receive()

    def get_description(self) -> EnvDescription:
        return self.description

    def get_episode_scalars(self) -> dict[str, float]:
        return self.call("get_episode_scalars")

    def reset(self, seed: int) -> np.ndarray:
        return self.call("reset", seed)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        return self.call("step", action)

    def replay_episode(self, seed: int, actions: np.ndarray, checksums: np.ndarray) -> np.ndarray | None:
        return self.call("replay_episode", seed, actions, checksums)

    def evaluate_goals(self, achieved_goals: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.call("evaluate_goals", achieved_goals, goals)

    def render(self) -> np.ndarray:
        return self.call("render")


class WorkerPool:
    """An EnvSlice's interface, with the envs divided among workers. Steps pass through shared memory."""

    def __init__(
        self, factory: EnvFactory, env_count: int, worker_count: int, renders_first: bool, stack: ExitStack
    ) -> None:
        bounds = [index * env_count // worker_count for index in range(worker_count + 1)]
        self.env_indices: dict[Worker, range] = {}
        registrations = serialize_registrations(factory.env_id)
        for start, stop in itertools.pairwise(bounds):
            worker = Worker(factory)
            stack.callback(worker.close)
            stack.callback(worker.connection.close)
            self.env_indices[worker] = range(start, stop)
        for worker, indices in self.env_indices.items():
            stack.callback(worker.connection.close)  # these run first, so that the workers exit concurrently
            worker.send("make_envs", len(indices), renders_first and indices.start == 0, registrations)
        self.description = EnvDescription(*[worker.receive() for worker in self.env_indices][0])
        self.envs = [
            WorkerEnv(worker, index, self.description)
            for worker, indices in self.env_indices.items()
            for index in range(len(indices))
        ]
        self.share_arrays()

    def share_arrays(self) -> None:
        size = len(self.envs) * StepArrays.get_record_dtype(self.description).itemsize
        self.memory = SharedMemory(create=True, size=size)
        try:
            self.arrays = StepArrays.view_buffer(self.memory.buf, self.description, range(len(self.envs)))
            for worker, indices in self.env_indices.items():
                worker.send("attach_memory", self.memory.name, indices)
                worker.receive()
        finally:
            self.memory.unlink()  # the mappings outlive the name, so even a killed run leaves nothing behind

    def step_envs(self) -> None:
        for worker in self.env_indices:
            worker.send_bytes(STEP_MESSAGE)
        for worker in self.env_indices:
            worker.receive()

    def reset_envs(self, seeds: dict[int, int]) -> list[ResetResult]:
        seeds_by_worker = defaultdict[Worker, dict[int, int]](dict)
        for index, seed in seeds.items():
            seeds_by_worker[self.envs[index].worker][self.envs[index].index] = seed
        for worker, worker_seeds in seeds_by_worker.items():
            worker.send("reset_envs", worker_seeds)
        return [result for worker in seeds_by_worker for result in worker.receive()]
