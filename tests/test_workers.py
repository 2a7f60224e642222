"""The worker pool of --async-envs."""

import os
from pathlib import Path

import psutil
import pytest
from helpers import find_differences, for_runtime, read_scalars, train


@for_runtime
@pytest.mark.parametrize("num_workers", [0, 3])
def test_pool_equals_stepping_in_turn_and_leaves_nothing_behind(script, num_workers):
    processes = []
    names = []

    def inspect_workers(run):
        if not processes:
            names.append(run.envs.runner.memory.name)
            for worker in run.envs.runner.env_indices:
                process = psutil.Process(worker.process.pid)
                assert not any("libtorch" in item.path or "jaxlib" in item.path for item in process.memory_maps())
                processes.append(process)

    pooled = train(script, num_envs=5, async_envs=True, num_workers=num_workers, step_hook=inspect_workers)
    in_turn = train(script, num_envs=5)
    assert len(processes) == (num_workers or min(5, os.process_cpu_count()))
    assert not find_differences(pooled.directory, in_turn.directory)
    tag = "charts/episodic_return"
    assert read_scalars(pooled.directory)[tag] == read_scalars(in_turn.directory)[tag]
    assert not any(process.is_running() for process in processes) and not Path("/dev/shm", names[0]).exists()


@for_runtime
def test_a_worker_per_env_separates_process_wide_simulators(script):
    result = train(script, env_id="irregular_envs:SharedSimulator-v0", num_envs=3, async_envs=True, num_workers=3)
    assert not find_differences(result.directory, train(script, env_id="toy_envs:Tracking-v0", num_envs=3).directory)
