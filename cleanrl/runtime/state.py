"""Explicit, strict state: what a checkpoint holds, and how values map to named arrays.

The backends register their frameworks' types with `save_value` and `load_value`.
"""

import json
from collections.abc import Mapping
from functools import singledispatch
from typing import Any, ClassVar

import numpy as np

from cleanrl.runtime.errors import UsageError, require

type StateDict = dict[str, np.ndarray]
MISMATCH_REMEDY = "undo the edit to the script, or start a new run"


class StateReader:
    """Reads a state dict, and records which keys have been consumed."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.unread_keys = set(arrays)

    def read(self, key: str, like: np.ndarray | None = None) -> np.ndarray:
        """The array `key`, which must have the shape and dtype of `like` if that is given."""
        require(key in self.unread_keys, f"the checkpoint has no {key}: {MISMATCH_REMEDY}")
        self.unread_keys.remove(key)
        array = self.arrays[key]
        if like is not None and (array.shape, array.dtype) != (like.shape, like.dtype):
            mismatch = f"expected {like.dtype}{list(like.shape)}, got {array.dtype}{list(array.shape)}"
            raise UsageError(f"shape or dtype mismatch in {key}: {mismatch}: {MISMATCH_REMEDY}")
        return array

    def require_all_read(self) -> None:
        keys = ", ".join(sorted(self.unread_keys)[:3])
        require(not keys, f"the checkpoint has keys that the script does not: {keys}: {MISMATCH_REMEDY}")


class Stateful:
    """An object whose checkpointed attributes are listed in `state_names`."""

    state_names: ClassVar[tuple[str, ...]] = ()
    constant_names: ClassVar[tuple[str, ...]] = ()  # numbers, arrays and networks that `__init__` recreates

    def state_dict(self) -> StateDict:
        return save_value(self, "")

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore every attribute. A missing or unexpected key, shape or dtype is an error."""
        reader = StateReader(state)
        self.load_state("", reader)
        reader.require_all_read()

    def save_state(self, prefix: str) -> StateDict:
        state: StateDict = {}
        for name in self.state_names:
            require(hasattr(self, name), f"{type(self).__name__}.state_names lists {name}, which is not an attribute")
            state |= save_value(getattr(self, name), join_key(prefix, name))
        return state

    def load_state(self, prefix: str, reader: StateReader) -> None:
        for name in self.state_names:
            setattr(self, name, load_value(getattr(self, name), join_key(prefix, name), reader))

    def require_declared_state(self) -> None:
        """Reject an attribute that a checkpoint could hold but would omit, since a resume would silently reset it."""
        declared_names = {*self.state_names}
        for cls in type(self).__mro__:
            declared_names.update(getattr(cls, "constant_names", ()))
        for name, value in vars(self).items():
            if name not in declared_names and is_saveable(value):
                attribute = f"{type(self).__name__}.{name}"
                raise UsageError(f"{attribute} would not be saved: add it to state_names, or to constant_names")


def join_key(prefix: str, name: object) -> str:
    return f"{prefix}/{name}" if prefix else str(name)


def encode_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def decode_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def is_saveable(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(is_saveable, value.values() if isinstance(value, dict) else value))
    return save_value.dispatch(type(value)) is not save_value.dispatch(object)


@singledispatch
def save_value(value: object, key: str) -> StateDict:
    """`value` as arrays whose names start with `key`."""
    supported = "a number, array, generator, network, optimizer, Stateful, or a list, tuple or dict of those"
    raise UsageError(f"cannot save {key} of type {type(value).__name__}: state must be {supported}")


@singledispatch
def load_value(value: object, key: str, reader: StateReader) -> Any:
    """The saved counterpart of `value`, which provides the type and the structure, and may be updated in place."""
    raise UsageError(f"cannot load {key} into a {type(value).__name__}: initialize it with a value of its saved type")


@save_value.register
def save_stateful(value: Stateful, key: str) -> StateDict:
    return value.save_state(key)


@load_value.register
def load_stateful(value: Stateful, key: str, reader: StateReader) -> Stateful:
    value.load_state(key, reader)
    return value


@save_value.register
def save_array(value: int | float | np.number | np.bool_ | np.ndarray, key: str) -> StateDict:
    array = np.asarray(value)
    require(array.dtype.kind in "biuf", f"cannot save {key}: its dtype {array.dtype} is not a real number type")
    return {key: array}


@load_value.register
def load_array(value: np.ndarray, key: str, reader: StateReader) -> np.ndarray:
    return reader.read(key, value).copy()


@load_value.register
def load_number(value: int | float | np.number | np.bool_, key: str, reader: StateReader) -> object:
    array = reader.read(key)  # of any dtype: a sum that starts as the int 0 can become a float
    if array.ndim:
        return array.copy()
    is_python_type = array.dtype in (np.float64, np.int64, np.bool_) and not isinstance(value, np.generic)
    return array.item() if is_python_type else array[()]


@save_value.register
def save_generator(value: np.random.Generator, key: str) -> StateDict:
    return {key: encode_json(value.bit_generator.state)}


@load_value.register
def load_generator(value: np.random.Generator, key: str, reader: StateReader) -> np.random.Generator:
    value.bit_generator.state = decode_json(reader.read(key))
    return value


def get_items(container: list | tuple | dict) -> list[tuple[object, object]]:
    if isinstance(container, dict):
        return list(container.items())
    return list(zip(getattr(container, "_fields", range(len(container))), container, strict=True))


@save_value.register
def save_container(value: list | tuple | dict, key: str) -> StateDict:
    state: StateDict = {}
    for name, item in get_items(value):
        if item is not None:
            state |= save_value(item, join_key(key, name))
    return state


@load_value.register
def load_container(value: list | tuple | dict, key: str, reader: StateReader) -> object:
    items = {
        name: None if item is None else load_value(item, join_key(key, name), reader) for name, item in get_items(value)
    }
    if isinstance(value, dict):
        return items
    container_type: Any = type(value)
    return container_type(*items.values()) if hasattr(value, "_fields") else container_type(items.values())
