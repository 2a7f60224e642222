"""What is logged from an env's `info`: success, and the episode means of the keys in --log-info."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cleanrl.runtime.errors import EnvError

SUCCESS_KEYS = ("is_success", "success")
SUCCESS_TAG = "charts/success_rate"


def convert_scalar(value: Any, name: str) -> float:
    """A reward or a flag as a float. Envs also return these in one-element arrays and tuples."""
    if isinstance(value, float | int | np.number | np.bool_):
        return float(value)
    with suppress(TypeError, ValueError):
        if value is not None:
            return np.asarray(value, float).item()
    raise EnvError(f"expected {name} to be one number, got {value!r}: fix the env")


class EpisodeInfo:
    """Accumulates one episode's `info`.

    The last `is_success` counts, as in Gymnasium-Robotics. `success` counts at any step, as in Meta-World.
    """

    def __init__(self, keys: Sequence[str] = ()) -> None:
        self.keys = keys
        self.success: bool | None = None
        self.sums: dict[str, float] = {}
        self.counts: dict[str, int] = {}

    def add(self, info: dict[str, Any]) -> None:
        if "is_success" in info:
            with suppress(EnvError):  # not a flag, so the env means something else by this name
                self.success = convert_scalar(info["is_success"], "is_success") > 0
        elif "success" in info and not self.success:
            with suppress(EnvError):
                self.success = convert_scalar(info["success"], "success") > 0
        for key in self.keys:
            if key in info:
                self.sums[key] = self.sums.get(key, 0.0) + convert_scalar(info[key], f"info[{key!r}] for --log-info")
                self.counts[key] = self.counts.get(key, 0) + 1

    def get_scalars(self) -> dict[str, float]:
        """The values by their tags."""
        scalars = {f"info/{key}": total / self.counts[key] for key, total in self.sums.items()}
        return scalars if self.success is None else scalars | {SUCCESS_TAG: float(self.success)}
