"""A Playground run on one or more processes. All stop and save at the same step, and only process 0 writes."""

import ipaddress
import math
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils

from cleanrl.runtime.args import NonNegativeInt, PositiveFloat, PositiveInt, RunArgs
from cleanrl.runtime.errors import EnvError, require, translate_errors
from cleanrl.runtime.evaluation import Evaluation
from cleanrl.runtime.jax_backend import use_device
from cleanrl.runtime.playground import ShardedEnvs, make_simulator
from cleanrl.runtime.run import SAVE_INTERVAL, BaseRun, Summary
from cleanrl.runtime.vector_envs import EpisodeResult

MAX_DIVERGED_FRACTION = 0.5  # of the episodes that end in a rollout, if that is also half of the envs


@dataclass(kw_only=True)
class DistributedArgs(RunArgs):
    num_steps: PositiveInt = 128  # steps of each env per rollout
    coordinator: str | None = None  # HOST:PORT of process 0, to train on several hosts
    num_processes: PositiveInt = 1  # how many processes train together
    process_id: NonNegativeInt = 0  # this one's index; process 0 writes the run directory
    connect_timeout: PositiveFloat = 120.0  # seconds to wait for the other processes

    def validate(self) -> None:
        super().validate()
        require(self.process_id < self.num_processes, "--process-id must be below --num-processes")
        has_coordinator = re.fullmatch(r".+:\d+", self.coordinator or "")
        require(self.num_processes == 1 or has_coordinator, "--num-processes needs --coordinator HOST:PORT")


def get_bind_address(coordinator: str) -> str:
    """Many systems resolve their own host name to loopback, which other hosts cannot reach. Those bind everywhere."""
    host, _, port = coordinator.rpartition(":")
    if host == "localhost" or re.fullmatch(r"[\d.]+|\[.*\]", host):
        return coordinator
    with translate_errors(f"cannot resolve {host}: check --coordinator", OSError):
        address = socket.getaddrinfo(host, port)[0][4][0]
    return f"[::]:{port}" if ipaddress.ip_address(address).is_loopback else coordinator


def connect_processes(args: DistributedArgs) -> None:
    def exit_on_timeout() -> None:  # JAX's own timeout aborts with pages of C++ logs
        remedy = "start each with its own --process-id, or raise --connect-timeout"
        message = f"error: not all {args.num_processes} processes reached {args.coordinator}: {remedy}"
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    timer = threading.Timer(args.connect_timeout, exit_on_timeout)
    timer.start()
    try:
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            cluster_detection_method="deactivate",  # under Slurm it would hide all GPUs but one
            coordinator_bind_address=get_bind_address(args.coordinator or ""),
            initialization_timeout=int(args.connect_timeout) + 60,
        )
    finally:
        timer.cancel()


class PlaygroundRun(BaseRun[ShardedEnvs]):
    args: DistributedArgs
    agreed_signal_number = 0
    gathered_step: int | None = None

    @property
    def is_main_process(self) -> bool:
        return self.args.process_id == 0

    def get_steps_per_iteration(self) -> int:
        return self.args.num_envs * self.args.num_steps

    def create_envs(self) -> ShardedEnvs:
        args = self.args
        if args.num_processes > 1:
            connect_processes(args)
        device = self.stack.enter_context(use_device(args))
        device_count = jax.device_count(device.platform)
        require(args.num_envs % device_count == 0, f"--num-envs must be a multiple of the {device_count} devices")
        if device_count > 1 and jax.__version_info__ < (0, 12):  # its default partitioner crashes on MJX's rollout
            self.stack.callback(jax.config.update, "jax_use_shardy_partitioner", jax.config.jax_use_shardy_partitioner)
            jax.config.update("jax_use_shardy_partitioner", False)
        simulator = make_simulator(args.env_id, args.env_kwargs)
        self.periodic_save_time = time.monotonic() + SAVE_INTERVAL
        return ShardedEnvs(args.env_id, simulator, args.num_envs, args.num_steps, self.rng, device)

    def record_rollout(self, episode_count: int, return_sum: float, length_sum: int, diverged_count: int) -> None:
        """Count a rollout's steps, and log its episodes' means, since thousands can end at once."""
        step = self.envs.global_step + self.get_steps_per_iteration()
        self.envs.global_step = step
        if diverged_count >= MAX_DIVERGED_FRACTION * max(episode_count, self.args.num_envs):
            problem = f"{diverged_count} of {episode_count} episodes ended on a non-finite observation or reward"
            raise EnvError(f"step {step}: {problem}: fix the env")
        if episode_count:
            self.envs.finished_episodes.append(
                EpisodeResult(step, return_sum / episode_count, length_sum / episode_count)
            )
        if diverged_count:
            self.log_scalars(step, {"charts/diverged_episodes": int(diverged_count)})

    def end_step(self) -> None:
        if self.step_hook is not None:  # before the agreement, so that a stop that it requests applies to this step
            self.step_hook(self)
        requests = np.array([self.stop_request.signal_number, time.monotonic() > self.periodic_save_time])
        self.agreed_signal_number, should_save = multihost_utils.process_allgather(requests).max(0).tolist()
        self.next_save_time = -math.inf if should_save else math.inf
        self.run_periodic_tasks()

    def get_stop_signal(self) -> int:
        return self.agreed_signal_number

    def is_env_active(self) -> bool:
        return False  # a simulator on the device cannot block

    def select_evaluation_action(self, obs: np.ndarray) -> np.ndarray:
        return self.policy_writer.select_env_action(obs)  # stopping here would need every process

    def save(self) -> None:
        self.periodic_save_time = time.monotonic() + SAVE_INTERVAL
        if self.gathered_step != self.envs.global_step:
            self.envs.gather_simulator_state()
            self.gathered_step = self.envs.global_step
        if self.is_main_process:
            super().save()

    def save_before_exit(self) -> None:
        can_gather = self.args.num_processes == 1 or self.gathered_step == self.envs.global_step
        if self.is_main_process and can_gather:
            super().save_before_exit()

    # The other processes write nothing.

    def lock_directory(self) -> None:
        if self.is_main_process:
            super().lock_directory()

    def open_outputs(self) -> None:
        if self.is_main_process:
            super().open_outputs()

    def log_scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self.is_main_process:
            super().log_scalars(step, values)

    def log_episodes(self) -> None:
        if self.is_main_process:
            super().log_episodes()
        self.envs.finished_episodes.clear()

    def evaluate(self) -> Evaluation:
        return super().evaluate() if self.is_main_process else Evaluation()

    def finish(self) -> Summary:
        if self.is_main_process:
            return super().finish()
        self.save()
        return Summary(eval_return=math.nan, global_step=self.envs.global_step, run_dir="")
