"""A policy whose actor the file's layers cannot represent. It acts through the script that the user names."""

import importlib.util
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cleanrl.runtime.args import merge_saved_flags
from cleanrl.runtime.errors import require, translate_errors
from cleanrl.runtime.files import ArrayFile
from cleanrl.runtime.learned_state import get_learned_state, load_learned_state, read_matching_arrays
from cleanrl.runtime.observations import get_flat_size
from cleanrl.runtime.policy import Policy

PROBE_TOLERANCE = 1e-3  # in half action ranges


def import_script(path: Path) -> ModuleType:
    require(path.is_file() and path.suffix == ".py", f"there is no Python file {path}: check --script")
    spec: Any = importlib.util.spec_from_file_location(f"user_script_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up
    sys.path.insert(0, str(path.resolve().parent))  # as when the script is run
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.resolve().parent))
    return module


class ScriptPolicy(Policy):
    def __init__(self, file: ArrayFile, script_path: Path) -> None:
        super().__init__(file, file.config)
        script = import_script(script_path)
        remedy = "give the script as it was when it trained this policy"
        with translate_errors(f"{script_path} is not this run's script: {remedy}", AttributeError):
            agent_class = getattr(script, self.config["agent_class"])
            is_class = isinstance(agent_class, type)
            require(is_class and agent_class.state_names, f"{script_path} has no agent: {remedy}")
            defaults = script.Args()
        flags = merge_saved_flags(asdict(defaults), self.config["args"])
        args = script.Args(**flags | {name: False for name in flags if name.startswith("cuda")})
        obs_size = get_flat_size(self.obs_components)
        with script.use_device(args) as device:
            self.agent = agent_class(args, obs_size, self.low, self.high, device)
            self.normalizer = script.Normalizer(args, obs_size)
            components = {"agent": self.agent, "normalizer": self.normalizer}
            arrays = read_matching_arrays(get_learned_state(components), file, file.path, remedy)
            lagged_arrays = {key: file[key] for key in file if key.startswith("agent/lagged_actor")}  # with --overlap
            load_learned_state(components, arrays | lagged_arrays)
        self.probe_obs = file["probe_obs"]
        self.probe_action = file["probe_action"]
        is_same_actor = self.matches_probes(self.select_action(self.probe_obs))
        require(is_same_actor, f"the actor in {script_path} does not reproduce the policy's actions: {remedy}")

    def matches_probes(self, action: np.ndarray) -> bool:
        """Whether these are the actions that the trained actor took for `probe_obs`."""
        tolerance = PROBE_TOLERANCE * self.action_scale + 4 * np.spacing(abs(action))
        error = action.clip(self.low, self.high) - self.probe_action.clip(self.low, self.high)
        return bool((abs(error) <= tolerance).all())

    def select_action(self, obs: np.ndarray, deterministic: bool = True) -> np.ndarray:
        require(deterministic, "a policy that acts through its script cannot sample: pass deterministic=True")
        action = self.agent.scale_action(self.agent.select_action(self.normalizer.normalize_obs(np.atleast_2d(obs))))
        return action if obs.ndim == 2 else action[0]
