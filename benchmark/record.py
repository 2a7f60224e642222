"""Keeping a benchmark's figures with the hardware and versions that they came from."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cleanrl.tools._machine import describe_hardware

RESULTS = Path(__file__).parent / "results"


def describe_setting() -> dict[str, Any]:
    packages = "torch", "jax", "gymnasium", "mujoco", "stable-baselines3", "sbx-rl"
    return {"hardware": describe_hardware(), "versions": {name: version(name) for name in packages}}


def save_results(path: Path, name: str, figures: Any) -> None:
    """Add figures to a results file. What it holds from other hardware or versions is dropped."""
    results, current = json.loads(path.read_text()) if path.exists() else {}, describe_setting()
    results = results if results.get("setting") == current else {"setting": current}
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (results | {name: figures}).items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
