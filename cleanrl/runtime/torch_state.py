"""Checkpointing of PyTorch's tensors, modules, optimizers, schedulers and generators."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl.runtime.errors import require
from cleanrl.runtime.state import (
    MISMATCH_REMEDY,
    StateDict,
    StateReader,
    decode_json,
    encode_json,
    join_key,
    load_value,
    save_value,
)

# Entries of an optimizer's param_groups that depend on the device or the kernel, and so are not restored.
DEVICE_OPTIONS = ("params", "fused", "foreach", "capturable")


@save_value.register
def save_tensor(value: Tensor, key: str) -> StateDict:
    require(value.dtype != torch.bfloat16, f"cannot save {key}: NumPy has no bfloat16")
    return {key: value.numpy(force=True)}


@load_value.register
def load_tensor(value: Tensor, key: str, reader: StateReader) -> Tensor:
    value.detach().copy_(torch.tensor(reader.read(key, value.numpy(force=True))))
    return value


@save_value.register
def save_module(value: nn.Module, key: str) -> StateDict:
    return save_value(value.state_dict(), key)


@load_value.register
def load_module(value: nn.Module, key: str, reader: StateReader) -> nn.Module:
    value.load_state_dict(load_value(value.state_dict(), key, reader))
    return value


@save_value.register
def save_torch_generator(value: torch.Generator, key: str) -> StateDict:
    return save_tensor(value.get_state(), key)


@load_value.register
def load_torch_generator(value: torch.Generator, key: str, reader: StateReader) -> torch.Generator:
    return value.set_state(load_tensor(value.get_state(), key, reader))


def encode_tree(tree: Any, key: str, arrays: StateDict) -> Any:
    """The JSON structure of a state whose layout is unknown before the first step. Its tensors go into `arrays`."""
    if isinstance(tree, Tensor):
        arrays |= save_tensor(tree, key)
        return {"tensor": key}
    if isinstance(tree, dict):
        return {"dict": [[name, encode_tree(item, join_key(key, name), arrays)] for name, item in tree.items()]}
    if isinstance(tree, list | tuple):
        items = [encode_tree(item, join_key(key, index), arrays) for index, item in enumerate(tree)]
        return {"tuple" if isinstance(tree, tuple) else "list": items}
    tree = tree.item() if isinstance(tree, np.generic) else tree
    require(isinstance(tree, int | float | str | None), f"cannot save {key} of type {type(tree).__name__}")
    return tree


def decode_tree(structure: Any, reader: StateReader) -> Any:
    match structure:
        case {"tensor": key}:
            return torch.tensor(reader.read(key))
        case {"dict": items}:
            return {name: decode_tree(item, reader) for name, item in items}
        case {"tuple": items}:
            return tuple(decode_tree(item, reader) for item in items)
        case {"list": items}:
            return [decode_tree(item, reader) for item in items]
    return structure


def save_tree(owner: object, tree: dict[str, Any], key: str) -> StateDict:
    arrays: StateDict = {}
    structure = {"type": type(owner).__name__, "tree": encode_tree(tree, key, arrays)}
    return arrays | {join_key(key, "structure"): encode_json(structure)}


def load_tree(owner: object, key: str, reader: StateReader) -> dict[str, Any]:
    structure = decode_json(reader.read(join_key(key, "structure")))
    mismatch = f"expected {type(owner).__name__}, got {structure['type']}"
    require(structure["type"] == type(owner).__name__, f"type mismatch in {key}: {mismatch}: {MISMATCH_REMEDY}")
    return decode_tree(structure["tree"], reader)


@save_value.register
def save_optimizer(value: torch.optim.Optimizer, key: str) -> StateDict:
    tree = value.state_dict()
    tree["param_groups"] = [
        {name: option for name, option in group.items() if name not in DEVICE_OPTIONS} | {"lr": float(group["lr"])}
        for group in tree["param_groups"]
    ]
    return save_tree(value, tree, key)


@load_value.register
def load_optimizer(value: torch.optim.Optimizer, key: str, reader: StateReader) -> torch.optim.Optimizer:
    tree = load_tree(value, key, reader)
    groups = value.state_dict()["param_groups"]
    require(len(groups) == len(tree["param_groups"]), f"{key} has other parameter groups: {MISMATCH_REMEDY}")
    tree["param_groups"] = [group | saved for group, saved in zip(groups, tree["param_groups"], strict=True)]
    value.load_state_dict(tree)
    return value


@save_value.register
def save_scheduler(value: torch.optim.lr_scheduler.LRScheduler, key: str) -> StateDict:
    return save_tree(value, value.state_dict(), key)


@load_value.register
def load_scheduler(value: torch.optim.lr_scheduler.LRScheduler, key: str, reader: StateReader) -> object:
    value.load_state_dict(load_tree(value, key, reader))
    return value


def save_default_generators(key: str, device: torch.device) -> StateDict:
    cuda_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.empty(0, dtype=torch.uint8)
    return save_value({"cpu": torch.get_rng_state(), "cuda": cuda_state}, key)


def load_default_generators(key: str, device: torch.device, reader: StateReader) -> None:
    """A checkpoint has an empty state for a generator that its run did not use. That one keeps its seed."""
    cpu_state = torch.tensor(reader.read(join_key(key, "cpu")))
    cuda_state = torch.tensor(reader.read(join_key(key, "cuda")))
    if len(cpu_state):
        torch.set_rng_state(cpu_state)
    if len(cuda_state) and device.type == "cuda":
        torch.cuda.set_rng_state(cuda_state, device)
