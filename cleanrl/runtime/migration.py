"""Reading a format-1 checkpoint under the current keys."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping

import numpy as np

from cleanrl.runtime.errors import translate_errors
from cleanrl.runtime.files import ArrayFile
from cleanrl.runtime.state import StateDict, encode_json

VARIANCE_EPSILON = 1e-8  # format 1 added this before each square root, so its networks expect it
RENAMED_KEYS = {
    "agent/updates": "agent/update_count",
    "replay/added": "replay_buffer/insert_count",
    "last/logged": "run/last_logged_step",
    "envs/steps": "envs/global_step",
    "envs/seeds": "envs/episode_seeds",
    "envs/lengths": "envs/episode_lengths",
    "envs/returns": "envs/episode_returns",
    "envs/saved": "envs/simulator_state",
    "normalizer/returns": "normalizer/discounted_returns",
    "noise/noise": "exploration/noise",
    "noise/scale": "exploration/scale",
    "noise/steps": "exploration/step_count",
    "support/low": "support/low",
    "support/high": "support/high",
    "support/warned": "support/has_warned",
    "priorities/highest": "priorities/max_priority",
    "priorities/tree": "priorities/tree",
}
# Format 1 has no counterpart of these, so they keep their initial values.
ADDED_KEYS = re.compile(r"global_generators|replay_buffer/obs_origin|agent/state/(key|\w+/lr_fraction)")
JAX_KEY_RULES = [
    (r"^(actor|critics?)_optimizer\.0\.count$", r"state.\1.opt_state.0.count"),
    (r"^(actor|critics?)_optimizer\.0\.(mu|nu)\.", r"state.\1.opt_state.0.\2."),
    (r"^alpha_optimizer\.0\.count$", "state.temperature.opt_state.0.count"),
    (r"^alpha_optimizer\.0\.(mu|nu)$", r"state.temperature.opt_state.0.\1.log_alpha"),
    (r"^log_alpha$", "state.temperature.params.log_alpha"),
    (r"^(actor|critics?)\.", r"state.\1.params."),
    (r"^target_", "state.target_"),
    (r"^perturbed\.", "perturbed_params."),
    (r"Dense_", "params.Dense_"),
]
JAX_PPO_KEY_RULES = [
    (r"^(actor|critic)\.", r"state.learner.params.\1.params."),
    (r"^optimizer\.", "state.learner.opt_state."),
    (r"^(\w+_moments)\.batches", r"state.\1.batch_count"),
    (r"^(\w+_moments)\.lost", r"state.\1.kahan_compensation"),
    (r"^(\w+_moments)\.values", r"state.\1.values"),
]


class RenamedTransitions(Mapping[str, np.ndarray]):
    """The replay buffer's chunks, which are read one at a time."""

    def __init__(self, checkpoint: ArrayFile) -> None:
        self.checkpoint = checkpoint
        old_keys = [key for key in checkpoint if key.startswith("rows/")]
        self.old_keys = {key.replace("rows/", "replay_buffer/transitions/"): key for key in old_keys}

    def __getitem__(self, key: str) -> np.ndarray:
        return self.checkpoint[self.old_keys[key]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.old_keys)

    def __len__(self) -> int:
        return len(self.old_keys)


def migrate_normalizer(old: StateDict) -> StateDict:
    new = {}
    for name in "obs", "return":
        mean, variance = old[f"normalizer/{name}_moments"]
        new[f"normalizer/{name}_moments/count"] = old[f"normalizer/{name}_count"]
        new[f"normalizer/{name}_moments/mean"] = np.asarray(mean)
        new[f"normalizer/{name}_moments/variance"] = np.asarray(variance + VARIANCE_EPSILON)
    return new


def migrate_episodes(old: StateDict) -> StateDict:
    """Format 1 kept a ring of every env's actions, and no checksums."""
    ring = old["envs/history"]
    lengths = old["envs/lengths"]
    step_count = int(old["envs/steps"]) // len(lengths)
    histories = [
        ring[np.arange(step_count - min(length, len(ring)), step_count) % len(ring), index].tobytes()
        for index, length in enumerate(lengths)
    ]
    return {
        "envs/obs": old["envs/obs"].astype(np.float64),
        "envs/action_history": np.frombuffer(b"".join(histories), np.uint8),
        "envs/action_history_sizes": np.array([len(history) for history in histories]),
        "envs/checksum_history": np.zeros(0, np.uint8),
        "envs/checksum_history_sizes": np.zeros(len(lengths), np.int64),
    }


def migrate_torch_optimizer(weights: StateDict, name: str) -> StateDict:
    """Format 1 kept Adam's moments in one flat array, in the order of the parameters."""
    prefixes = {"optimizer": ("actor.", "critic."), "alpha_optimizer": ("log_alpha",)}
    prefix = prefixes.get(name, name.removesuffix("_optimizer"))
    parameters = [
        array for key, array in weights.items() if key.startswith(prefix) and not re.search("action_|optimizer", key)
    ]
    moments = np.split(weights[f"{name}.moments"], np.cumsum([array.size for array in parameters])[:-1], axis=1)
    new: StateDict = {}
    states = []
    for index, (parameter, (mean, square)) in enumerate(zip(parameters, moments, strict=True)):
        shape = parameter.shape
        state = {"step": weights[f"{name}.count"], "exp_avg": mean.reshape(shape), "exp_avg_sq": square.reshape(shape)}
        new |= {f"agent/{name}/state/{index}/{entry}": array for entry, array in state.items()}
        states.append(
            [index, {"dict": [[entry, {"tensor": f"agent/{name}/state/{index}/{entry}"}] for entry in state]}]
        )
    tree = {"dict": [["state", {"dict": states}], ["param_groups", {"list": [{"dict": []}]}]]}
    return new | {f"agent/{name}/structure": encode_json({"type": "Adam", "tree": tree})}


def migrate_torch_agent(weights: StateDict, is_ppo: bool, has_layer_norm: bool) -> StateDict:
    new = {f"agent/generators/{name}": np.zeros(0, np.uint8) for name in ("cpu", "cuda")}
    for key, array in weights.items():
        name, _, path = key.partition(".")
        if name.endswith("optimizer"):
            new |= migrate_torch_optimizer(weights, name) if path == "moments" else {}
        elif name == "perturbed":
            index, _, path = path.partition(".")
            new[f"agent/perturbed_actors/{index}/{renumber_layer(path, 2)}"] = array
        elif name != "host_actor":
            # Off-policy layers included their activation, which is now a module of its own.
            stride = 1 if is_ppo else 3 if has_layer_norm and "critic" in name else 2
            path = f"networks.{path}" if name.endswith("critics") else path
            new[f"agent/{name}/{renumber_layer(path, stride)}".rstrip("/")] = array
    return new


def renumber_layer(path: str, stride: int) -> str:
    return re.sub(r"\bnet\.(\d+)", lambda match: f"net.{stride * int(match[1])}", path)


def migrate_jax_agent(weights: StateDict, is_ppo: bool) -> StateDict:
    has_twin_critics = any(key.startswith("critics.") for key in weights)
    new = {}
    for key, array in weights.items():
        if re.fullmatch(r"\w+_optimizer\.1\.count", key):  # the annealing schedule's own counter
            continue
        key = key.replace("critic_optimizer", "critics_optimizer") if has_twin_critics else key
        for pattern, replacement in JAX_PPO_KEY_RULES if is_ppo else JAX_KEY_RULES:
            key = re.sub(pattern, replacement, key)
        if key.endswith("moments.values"):
            array = np.stack([array[0], array[1] + np.float32(VARIANCE_EPSILON)])
        key = "agent/" + key.replace(".", "/")
        new[key] = array
        if "/opt_state/" in key and key.endswith("/count"):
            new[key.partition("/opt_state/")[0] + "/step"] = array
    return new


def migrate_format_1(checkpoint: ArrayFile, initial_state: StateDict) -> Mapping[str, np.ndarray]:
    """The checkpoint's state under the current keys. `initial_state` is that of the components before loading."""
    config = checkpoint.config
    old = {key: checkpoint[key] for key in checkpoint if not key.startswith("rows/")}
    weights = {key.removeprefix("weights/"): array for key, array in old.items() if key.startswith("weights/")}
    is_ppo = "num_minibatches" in config["args"]
    with translate_errors("cannot migrate this format-1 checkpoint of an edited script", LookupError, ValueError):
        new = {key: array for key, array in initial_state.items() if ADDED_KEYS.fullmatch(key)}
        new |= {RENAMED_KEYS[key]: array for key, array in old.items() if key in RENAMED_KEYS}
        new |= {key: array for key, array in old.items() if key.startswith("rollout/")}
        new["run/rng"] = encode_json(config["rng"])
        if "simulator" not in config["script"]:
            new |= migrate_normalizer(old) | migrate_episodes(old)
        if config["script"]["framework"] == "torch":
            new |= migrate_torch_agent(weights, is_ppo, config["args"].get("layer_norm", False))
        else:
            new |= migrate_jax_agent(weights, is_ppo)
    return ChainMap(new, RenamedTransitions(checkpoint))  # type: ignore[arg-type]
