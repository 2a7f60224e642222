"""The policy file: its reader, which acts with NumPy alone, and its writer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cleanrl.runtime.errors import require
from cleanrl.runtime.observations import flatten_observation

type Layers = Sequence[tuple[np.ndarray, np.ndarray]]  # the (weight, bias) of each linear layer
POLICY_FILE = "policy.safetensors"
BEST_POLICY_FILE = "best_policy.safetensors"
BRANCH_NAMES = ("features", "encoder")  # in TD7, their outputs are the input of the layers
OBS_CLIP = 10
FLOAT32_OFFSET_LIMIT = 1000  # |mean| / std at which float32 rounding reaches 6e-5 standard deviations


def read_layers(arrays: Mapping[str, np.ndarray], prefix: str) -> Layers:
    """In float64 the result does not depend on the batch size or the order of a sum, so other runtimes can match it."""
    return [
        (arrays[f"{prefix}.{index}.weight"].T.astype(float), arrays[f"{prefix}.{index}.bias"].astype(float))
        for index in range(sum(name.startswith(f"{prefix}.") for name in arrays) // 2)
    ]


def apply_branch(x: np.ndarray, layers: Layers) -> np.ndarray:
    """Linear layers with ELU between them, and then a division by the mean magnitude."""
    for index, (weight, bias) in enumerate(layers):
        if index:
            x = np.where(x > 0, x, np.expm1(np.minimum(x, 0)))
        x = x @ weight + bias
    return x / np.maximum(abs(x).mean(-1, keepdims=True), 1e-8)


class Policy:
    """A trained actor with its observation statistics and action bounds: raw observations in, env actions out."""

    def __init__(self, arrays: Mapping[str, np.ndarray], config: dict[str, Any], seed: int | None = None) -> None:
        self.config = config
        self.rng = np.random.default_rng(seed)
        self.activation = config["script"]["activation"]
        self.squash = config["script"]["squash"]
        self.obs_components = config["spaces"]["observation"]
        action_space = config["spaces"]["action"]
        self.action_shape = tuple(action_space["shape"])
        self.action_dtype = np.dtype(action_space["dtype"])
        self.low = np.array(action_space["low"])
        self.high = np.array(action_space["high"])
        self.action_scale = arrays["action_scale"]
        self.action_bias = arrays["action_bias"]
        self.obs_stats = arrays.get("obs_stats")
        self.log_std = arrays.get("log_std")
        self.layers = read_layers(arrays, "layers")
        self.branches = [read_layers(arrays, name) for name in BRANCH_NAMES if f"{name}.0.weight" in arrays]

    @property
    def input_dtype(self) -> type[np.floating]:
        """float32, unless a feature lies so far from zero that float32 cannot resolve its variation."""
        if self.obs_stats is None or self.obs_stats.dtype == np.float32 or self.config.get("obs_dtype") == "float32":
            return np.float32
        mean, std = self.obs_stats
        return np.float64 if (abs(mean) > FLOAT32_OFFSET_LIMIT * std).any() else np.float32

    def flatten(self, observation: Any) -> np.ndarray:
        """An observation as the vector that the ONNX export takes, or a batch as a matrix of them."""
        return flatten_observation(observation, self.obs_components, allow_batch=True).astype(self.input_dtype)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        """The action for an observation, or the actions for a batch, in Stable-Baselines3's `(action, state)` form.

        With `deterministic=False`, SAC and PPO policies sample. The others have no distribution to sample from.
        """
        obs = flatten_observation(observation, self.obs_components, allow_batch=True)
        require(np.isfinite(obs).all(), "the observation is not finite")
        action = self.select_action(obs, deterministic).clip(self.low, self.high).astype(self.action_dtype)
        return action.reshape(action.shape[:-1] + self.action_shape), None

    def select_action(self, obs: np.ndarray, deterministic: bool = True) -> np.ndarray:
        """Flat, unclipped actions in the env's units, for flat raw observations."""
        if self.obs_stats is not None:
            mean, std = self.obs_stats
            obs = ((obs.astype(mean.dtype) - mean) / std).clip(-OBS_CLIP, OBS_CLIP)  # float32 in format 1
        outputs = self.apply_layers(obs.astype(np.float32))
        action = outputs[..., : len(self.low)]
        if not deterministic:
            action = action + self.compute_std(outputs[..., len(self.low) :]) * self.rng.standard_normal(action.shape)
        return self.action_bias + self.action_scale * self.squash_action(action)

    def apply_branches(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([apply_branch(x, layers) for layers in self.branches], -1) if self.branches else x

    def apply_layers(self, x: np.ndarray) -> np.ndarray:
        x = self.apply_branches(x.astype(float))
        for weight, bias in self.layers[:-1]:
            x = self.apply_activation(x @ weight + bias)
        weight, bias = self.layers[-1]
        return x @ weight + bias

    def apply_activation(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x) if self.activation == "tanh" else np.maximum(x, 0)

    def squash_action(self, action: np.ndarray) -> np.ndarray:
        return np.tanh(action) if self.squash == "tanh" else action

    def compute_std(self, log_std_outputs: np.ndarray) -> np.ndarray | float:
        if "log_std_range" in self.config["script"]:
            low, high = self.config["script"]["log_std_range"]
            return np.exp((high + low) / 2 + (high - low) / 2 * np.tanh(log_std_outputs))
        return 0.0 if self.log_std is None else np.exp(self.log_std)


class ActorArrays(NamedTuple):
    layers: Layers  # with weights as (out, in)
    others: dict[str, np.ndarray]  # action_scale, action_bias and, for PPO, log_std
    features: Layers = ()
    encoder: Layers = ()


def build_policy_arrays(actor: ActorArrays, obs_stats: np.ndarray | None) -> dict[str, np.ndarray]:
    """A copy of the actor under the policy file's names."""
    arrays = dict(actor.others)
    for prefix in "layers", *BRANCH_NAMES:
        for index, (weight, bias) in enumerate(getattr(actor, prefix)):
            arrays[f"{prefix}.{index}.weight"] = weight
            arrays[f"{prefix}.{index}.bias"] = bias
    if obs_stats is not None:
        arrays["obs_stats"] = obs_stats
    return {name: np.array(array) for name, array in arrays.items()}


def make_probes(obs: np.ndarray, obs_stats: np.ndarray | None) -> np.ndarray:
    """Some of `obs`, and random observations from 0.01 to 20 standard deviations from the mean."""
    mean, std = (0.0, 1.0) if obs_stats is None else obs_stats
    noise = np.random.default_rng(0).normal(size=(64, obs.shape[1])) * np.logspace(-2, 1.3, 64)[:, None]
    return np.concatenate([obs[:64], mean + np.where(np.isfinite(std), std, 1) * noise])


def is_equivalent_policy(
    arrays: dict[str, np.ndarray], config: dict[str, Any], probes: np.ndarray, live_action: np.ndarray
) -> bool:
    """Whether `arrays` act on `probes` as the live agent does. The script may have been edited."""
    try:
        policy = Policy(arrays, config)
        actual = policy.select_action(probes)
    except ValueError, LookupError:  # the layers do not compose, or an array is missing
        return False
    mean, std = (0.0, 1.0) if policy.obs_stats is None else policy.obs_stats
    x = policy.apply_branches((probes - mean) / std)
    tolerance = np.full_like(
        x, 1e-4 if policy.branches else 0
    )  # an upper estimate of the live actor's float32 rounding error
    for weight, bias in policy.layers:
        tolerance = np.sqrt(tolerance**2 @ weight**2) + 3e-6 * (1 + abs(x) @ abs(weight))
        x = policy.apply_activation(x @ weight + bias)
    tolerance = abs(policy.action_scale) * tolerance[:, : len(policy.low)] + 2 * np.spacing(abs(actual))
    return bool((abs(actual - live_action) <= tolerance).all())
