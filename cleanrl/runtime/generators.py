"""The global generators of `random` and `numpy.random`, which some envs draw from instead of `self.np_random`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cleanrl.runtime.state import StateDict, Stateful, StateReader, decode_json, encode_json


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def get_global_generator_state() -> list[Any]:
    """Both generators' states, as JSON-serializable values."""
    name, keys, *position_and_cache = np.random.get_state()
    return [random.getstate(), (name, np.asarray(keys).tolist(), *position_and_cache)]


def set_global_generator_state(state: list[Any]) -> None:
    (version, keys, cached_gaussian), numpy_state = state
    random.setstate((version, tuple(keys), cached_gaussian))
    np.random.set_state(tuple(numpy_state))


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    state = get_global_generator_state()
    try:
        yield
    finally:
        set_global_generator_state(state)


class GlobalGenerators(Stateful):
    """Puts the global generators in the checkpoint."""

    def save_state(self, prefix: str) -> StateDict:
        return {prefix: encode_json(get_global_generator_state())}

    def load_state(self, prefix: str, reader: StateReader) -> None:
        set_global_generator_state(decode_json(reader.read(prefix)))
