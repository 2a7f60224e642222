"""The parts of the docs that come from the source: code excerpts, flag tables and presets."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from cleanrl.runtime.args import GymnasiumArgs, RunArgs, format_flag

ROOT = Path(__file__).parent.parent
FIELD_PATTERN = re.compile(r"(?m)^    (\w+): .+? = (.+?)  # (.+)$")
SHOWN_DEFAULTS = {"env_kwargs": "`{}`", "exp_name": "the script's name", "wandb_project_name": "`cleanRL`"}


def get_source_path(name: str) -> Path:
    """A module by its path in the package, or a script by a short name such as td3 or td3_jax."""
    return ROOT / "cleanrl" / (re.sub(r"^([a-z0-9]+|sac_her)(_jax)?$", r"\1_continuous_action\2", name) + ".py")


def read_definition(path: Path, name: str) -> str:
    """The source of a function, a class or a `Class.method`, with its decorators."""
    text = path.read_text(encoding="utf-8")
    node: Any = ast.parse(text)
    for part in name.split("."):
        node = {getattr(child, "name", None): child for child in node.body}[part]
    first_line = min(item.lineno for item in [node, *node.decorator_list])
    return textwrap.dedent("\n".join(text.splitlines()[first_line - 1 : node.end_lineno]))


def format_code_block(path: Path, code: str) -> str:
    return f'```python title="{path.name}"\n{code}\n```'


def format_definitions(module: str, *names: str) -> str:
    path = get_source_path(module)
    return format_code_block(path, "\n\n\n".join(read_definition(path, name) for name in names))


def format_loop_lines(script: str, first_word: str, last_word: str) -> str:
    """The lines of `train` from the first that contains `first_word` to the next that contains `last_word`."""
    path = get_source_path(script)
    lines = read_definition(path, "train").splitlines()
    start = next(index for index, line in enumerate(lines) if first_word in line)
    end = next(index for index, line in enumerate(lines) if last_word in line and index >= start)
    return format_code_block(path, textwrap.dedent("\n".join(lines[start : end + 1])))


def format_preset(script: str) -> str:
    path = get_source_path(script)
    [block] = re.findall(r"(?ms)^FAST.*?^\)", path.read_text(encoding="utf-8"))
    return format_code_block(path, block)


def format_table(rows: list[dict[str, Any]]) -> str:
    cells = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in cells)


def format_flags(script: str) -> str:
    """The flags that a script adds or overrides. `common` and `gymnasium` name the base classes."""
    base_classes: dict[str, type] = {"common": RunArgs, "gymnasium": GymnasiumArgs}
    if script in base_classes:
        classes = [base_classes[script]]
    else:
        args_class = importlib.import_module(f"cleanrl.{get_source_path(script).stem}").Args
        classes = [cls for cls in args_class.__mro__ if cls not in GymnasiumArgs.__mro__]
    rows: dict[str, dict[str, str]] = {}
    for cls in classes:
        for name, default, meaning in FIELD_PATTERN.findall(inspect.getsource(cls)):
            meaning += " (PyTorch only)" if cls.__name__ == "TorchArgs" else ""
            row = {
                "Flag": f"`{format_flag(name)}`",
                "Default": SHOWN_DEFAULTS.get(name, f"`{default}`"),
                "Meaning": meaning,
            }
            if name != "exp_name" or script == "common":
                rows.setdefault(name, row)
    return format_table(list(rows.values()))
