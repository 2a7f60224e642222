"""The networks and statistics in a run's state: what --init-from loads, and what an edited actor's policy holds."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl.runtime.args import GymnasiumArgs, format_flag
from cleanrl.runtime.errors import UsageError, require
from cleanrl.runtime.files import ArrayFile
from cleanrl.runtime.migration import migrate_format_1
from cleanrl.runtime.run_directory import CHECKPOINT_FILE
from cleanrl.runtime.state import StateDict, StateReader

LEARNED_COMPONENTS = {"agent", "normalizer", "policy_normalizer", "support"}  # the last has D4PG's atoms
TRAINING_KEYS = re.compile(
    r"/(generators|opt_state|perturbed_\w+|priorities)(/|$)"
    r"|/(update_count|step|lr_fraction|key|discounted_returns|has_warned)$"
)
# With another value, the same weights would compute another function.
NETWORK_FLAGS = ("hidden_sizes", "normalize_obs", "layer_norm", "v_min", "v_max")


def save_learned_components(components: Mapping[str, Any]) -> StateDict:
    """Not through `save_value`, since the classes of a bundled script derive from its own copy of Stateful."""
    state: StateDict = {}
    for name in sorted(LEARNED_COMPONENTS & components.keys()):
        state |= components[name].save_state(name)
    return state


def get_learned_state(components: Mapping[str, Any]) -> StateDict:
    """The state without optimizers, counters and generators. Its arrays can be views."""
    state = save_learned_components(components)
    # Only PyTorch's optimizers and schedulers have this key.
    optimizers = tuple(key.removesuffix("structure") for key in state if key.endswith("/structure"))
    return {key: array for key, array in state.items() if not (key.startswith(optimizers) or TRAINING_KEYS.search(key))}


def load_learned_state(components: Mapping[str, Any], arrays: StateDict) -> None:
    """Replace these arrays, and leave the rest of the state as it is."""
    reader = StateReader(save_learned_components(components) | arrays)
    for name in LEARNED_COMPONENTS & components.keys():
        components[name].load_state(name, reader)


def read_matching_arrays(expected: StateDict, saved: Mapping[str, np.ndarray], source: Path, remedy: str) -> StateDict:
    """The saved counterpart of each expected array, which must have its shape."""
    arrays = {}
    for key, array in expected.items():
        require(key in saved, f"{source} has no {key}: {remedy}")
        arrays[key] = saved[key]
        shapes = f"{source} has {list(arrays[key].shape)}, but here it is {list(array.shape)}"
        require(arrays[key].shape == array.shape, f"shape mismatch in {key}: {shapes}: {remedy}")
    return arrays


def describe_spaces(spaces: dict[str, Any]) -> str:
    components = ("".join(f"{key}: " for key in item["path"]) + str(item["shape"]) for item in spaces["observation"])
    return f"observations {', '.join(components)} and actions {spaces['action']['shape']}"


def require_compatible_run(args: GymnasiumArgs, config: dict[str, Any], saved_config: dict[str, Any]) -> None:
    source = args.init_from
    saved_script = saved_config["script"]["name"]
    require(saved_script == config["script"]["name"], f"{source} was written by {saved_script}.py: use that script")
    for name in NETWORK_FLAGS:
        value = config["args"].get(name)
        saved_value = saved_config["args"].get(name, getattr(type(args), name, None))
        require(value == saved_value, f"{format_flag(name)} is {value}, but {source} has {saved_value}: use that value")
    spaces = describe_spaces(config["spaces"])
    saved_spaces = describe_spaces(saved_config["spaces"])
    require(spaces == saved_spaces, f"shape mismatch: {source} has {saved_spaces}, but {args.env_id} has {spaces}")


def recenter_constant_features(arrays: StateDict, obs: np.ndarray) -> None:
    """The networks have only seen 0 for a feature that never varied. It stays 0 at the new env's value."""
    mean = arrays["normalizer/obs_moments/mean"]
    is_constant = np.sqrt(arrays["normalizer/obs_moments/variance"]) <= 1e-14 * abs(mean)
    arrays["normalizer/obs_moments/mean"] = np.where(is_constant, obs, mean)


def initialize_from_run(args: GymnasiumArgs, config: dict[str, Any], components: Mapping[str, Any]) -> None:
    """Load the networks and statistics of the run `args.init_from`."""
    path = Path(args.init_from or "")
    path = path if path.name == CHECKPOINT_FILE else path / CHECKPOINT_FILE
    if not path.is_file():
        raise UsageError(f"--init-from needs a run directory that has a {CHECKPOINT_FILE}, not {args.init_from}")
    checkpoint = ArrayFile(path, f"{path} is corrupt: restore it from a copy")
    require_compatible_run(args, config, checkpoint.config)
    saved = migrate_format_1(checkpoint, {}) if checkpoint.config["format_version"] == 1 else checkpoint
    # The new env's bounds apply, TD7 assesses its policy anew, and SAC's --alpha holds with --no-autotune.
    own_names: tuple[str, ...] = ("action_scale", "action_bias", "has_checkpoint")
    if not config["args"].get("autotune"):
        own_names += ("log_alpha",)
    expected = {key: array for key, array in get_learned_state(components).items() if not key.endswith(own_names)}
    arrays = read_matching_arrays(expected, saved, path, "use the script that wrote it")
    if "normalizer/obs_moments/mean" in arrays:  # an edited script can have another normalizer
        recenter_constant_features(arrays, components["envs"].obs[0])
    load_learned_state(components, arrays)
