"""The one conversion from an env's observation to a flat vector, for training, evaluation and `load_policy`."""

import math
from typing import Any, NotRequired, TypedDict

import numpy as np

from cleanrl.runtime.errors import UsageError, require, translate_errors


class ObsComponent(TypedDict):
    """A Box, Discrete, MultiDiscrete or MultiBinary leaf of an observation space."""

    path: list[str | int]  # the keys that lead to it through Dict and Tuple spaces
    shape: list[int]
    one_hot: NotRequired[list[int]]  # for a discrete space: the number of values of each element
    start: NotRequired[list[int]]  # and the lowest value of each


def format_component_name(component: ObsComponent) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in component["path"])


def get_flat_size(components: list[ObsComponent]) -> int:
    return sum(sum(item["one_hot"]) if "one_hot" in item else math.prod(item["shape"]) for item in components)


def encode_one_hot(values: np.ndarray, component: ObsComponent) -> np.ndarray:
    encodings = []
    for index, (start, size) in enumerate(zip(component["start"], component["one_hot"], strict=True)):
        encoding = values[..., index, None] == start + np.arange(size)
        require(encoding.any(-1).all(), f"{format_component_name(component)} is outside its discrete space")
        encodings.append(encoding)
    return np.concatenate(encodings, -1, dtype=np.float64)


def flatten_component(observation: Any, component: ObsComponent, allow_batch: bool) -> np.ndarray:
    shape = tuple(component["shape"])
    try:
        for key in component["path"]:
            observation = observation[key]
        values = np.array(observation, np.float64)  # a copy, because envs reuse their buffers
    except LookupError, TypeError, ValueError:
        raise UsageError(f"expected {format_component_name(component)} to be an array of shape {shape}") from None
    if values.shape == shape:
        values = values.ravel()
    elif allow_batch and values.shape[1:] == shape:
        values = values.reshape(len(values), math.prod(shape))
    elif not allow_batch and values.size == math.prod(shape):
        values = values.ravel()
    else:
        raise UsageError(f"expected {format_component_name(component)} to have shape {shape}, got {values.shape}")
    return encode_one_hot(values, component) if "one_hot" in component else values


def flatten_observation(observation: Any, components: list[ObsComponent], allow_batch: bool = False) -> np.ndarray:
    """A float64 vector in the order of `gymnasium.spaces.flatten`, whatever dtype the space declares."""
    if len(components) == 1:
        return flatten_component(observation, components[0], allow_batch)
    columns = [flatten_component(observation, component, allow_batch) for component in components]
    with translate_errors("the components of the observation have different batch sizes", ValueError):
        return np.concatenate(columns, -1)
