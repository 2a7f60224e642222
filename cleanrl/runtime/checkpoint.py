"""Writing a run's policy, best policy and checkpoint, and loading the checkpoint."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from cleanrl.runtime.errors import DivergenceError, UsageError, require
from cleanrl.runtime.files import ArrayFile, write_arrays
from cleanrl.runtime.learned_state import get_learned_state
from cleanrl.runtime.logger import print_message
from cleanrl.runtime.migration import migrate_format_1
from cleanrl.runtime.policy import (
    BEST_POLICY_FILE,
    POLICY_FILE,
    ActorArrays,
    build_policy_arrays,
    is_equivalent_policy,
    make_probes,
)
from cleanrl.runtime.run_directory import CHECKPOINT_FILE
from cleanrl.runtime.state import StateDict, Stateful, StateReader, save_value

type PolicyContent = tuple[StateDict, dict[str, Any]]  # a policy file's arrays and config


class PolicyAgent(Protocol):
    def select_action(self, obs: np.ndarray) -> np.ndarray: ...

    def scale_action(self, action: np.ndarray) -> np.ndarray: ...

    def get_actor_arrays(self) -> ActorArrays: ...


class ObsNormalizer(Protocol):
    def get_obs_stats(self) -> np.ndarray | None: ...

    def normalize_obs(self, obs: np.ndarray) -> np.ndarray: ...


def open_checkpoint(directory: Path, run_id: str) -> ArrayFile:
    path = directory / CHECKPOINT_FILE
    checkpoint = ArrayFile(path, f"{path} is missing or corrupt: restore it from a copy, or start a new run")
    saved_id = checkpoint.config.get("run_id")
    require(
        saved_id == run_id, f"run_id mismatch in {path}: expected {run_id}, got {saved_id}: restore this run's file"
    )
    return checkpoint


def load_checkpoint(checkpoint: ArrayFile, components: dict[str, Stateful]) -> None:
    arrays: Mapping[str, np.ndarray] = checkpoint
    if checkpoint.config["format_version"] == 1:
        arrays = migrate_format_1(checkpoint, save_value(components, ""))
    reader = StateReader(arrays)
    for name, component in components.items():
        component.load_state(name, reader)
    reader.require_all_read()


def require_valid_state(state: StateDict, global_step: int) -> None:
    """A diverged run must not replace its last valid files. A scalar may be infinite, as a running maximum starts."""
    for key, array in state.items():
        if array.dtype.kind == "f" and "/transitions/" not in key:
            is_valid = np.isfinite(array).all() if array.ndim else not np.isnan(array)
            if not is_valid:
                raise DivergenceError(f"step {global_step}: {key} is not finite: normalize, or lower the learning rate")


class PolicyWriter:
    """Writes the latest policy, and the one with the highest return so far."""

    def __init__(self, directory: Path, config: dict[str, Any], agent: PolicyAgent, normalizer: ObsNormalizer) -> None:
        self.directory = directory
        self.config = config
        self.agent = agent
        self.normalizer = normalizer
        self.has_reported_edit = False
        self.best_return = -math.inf
        self.unwritten_best: PolicyContent | None = None
        with suppress(UsageError):  # there is none yet
            self.best_return = ArrayFile(directory / BEST_POLICY_FILE, "").config["episodic_return"]

    def select_env_action(self, obs: np.ndarray) -> np.ndarray:
        """The live agent's noise-free action in the env's units, for raw observations."""
        return self.agent.scale_action(self.agent.select_action(self.normalizer.normalize_obs(obs)))

    def copy_policy(self, obs: np.ndarray, **details: float) -> PolicyContent | None:
        """The actor's layers if they act as it does, and otherwise the agent's state, which needs its script."""
        obs_stats = self.normalizer.get_obs_stats()
        arrays = build_policy_arrays(self.agent.get_actor_arrays(), obs_stats)
        probes = make_probes(obs, obs_stats)
        action = self.select_env_action(probes)
        if is_equivalent_policy(arrays, self.config, probes, action):
            return arrays, self.config | details
        if "simulator" in self.config["script"]:  # only its run can construct that agent
            self.report_edit(f"{POLICY_FILE} cannot represent this actor, and is not written. The checkpoint has it.")
            return None
        self.report_edit("This actor is not a plain MLP, so pass --script with its file to eval, video and export.")
        state = get_learned_state({"agent": self.agent, "normalizer": self.normalizer})
        arrays = {name: array for name, array in arrays.items() if "." not in name}  # without the layers
        arrays |= {key: np.array(array) for key, array in state.items()} | {"probe_obs": probes, "probe_action": action}
        return arrays, self.config | details | {"agent_class": type(self.agent).__name__}

    def report_edit(self, message: str) -> None:
        if not self.has_reported_edit:
            self.has_reported_edit = True
            print_message(message)

    def record_return(self, episodic_return: float, global_step: int, obs: np.ndarray) -> None:
        """Keep a copy of the current policy in memory if `episodic_return` is the highest so far."""
        if episodic_return > self.best_return:
            self.best_return = episodic_return
            self.unwritten_best = self.copy_policy(obs, global_step=global_step, episodic_return=episodic_return)

    def write_latest(self, global_step: int, obs: np.ndarray) -> None:
        content = self.copy_policy(obs, global_step=global_step)
        if content is not None:
            write_arrays(self.directory / POLICY_FILE, *content)

    def write_best(self) -> None:
        if self.unwritten_best is not None:
            write_arrays(self.directory / BEST_POLICY_FILE, *self.unwritten_best)
            self.unwritten_best = None
