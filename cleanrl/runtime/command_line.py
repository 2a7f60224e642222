"""Parsing a script's command line: presets, resumed runs and the syntax of W&B sweeps."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_origin, get_type_hints

import tyro

from cleanrl.runtime.args import RunArgs, ScriptInfo, format_flag, merge_saved_flags, parse_literal
from cleanrl.runtime.errors import require, translate_errors
from cleanrl.runtime.references import require_trusted_env_id, require_trusted_wrappers
from cleanrl.runtime.run_directory import read_resumable_config

BOOLEAN_WORDS = {"true": True, "1": True, "false": False, "0": False}


def normalize_argv(argv: list[str], args_class: type[RunArgs]) -> list[str]:
    """Rewrite `--x=True` as `--x`, `--x=False` as `--no-x`, and `--sizes=[64, 64]` as `--sizes 64 64`."""
    hints = get_type_hints(args_class)
    remaining = list(argv)
    normalized = []
    while remaining:
        word = remaining.pop(0)
        flag, separator, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        hint = hints.get(name) if flag.startswith("--") else None
        if hint is bool and not separator and remaining and remaining[0].lower() in BOOLEAN_WORDS:
            value = remaining.pop(0)
        if hint is bool and (value or separator):
            require(value.lower() in BOOLEAN_WORDS, f"{format_flag(name)} must be True or False, not {value!r}")
            normalized.append(format_flag(name if BOOLEAN_WORDS[value.lower()] else f"no_{name}"))
        elif get_origin(hint) in (tuple, dict) and value.startswith(("[", "(", "{")):
            while remaining and not remaining[0].startswith("--"):  # a shell split the literal at its spaces
                value += " " + remaining.pop(0)
            with translate_errors(f"{format_flag(name)} is neither JSON nor a Python literal", ValueError, TypeError):
                normalized += [flag, *map(str, parse_literal(value))] if get_origin(hint) is tuple else [flag, value]
        else:
            normalized.append(word)
    return normalized


def parse_command_line[ArgsT: RunArgs](
    args_class: type[ArgsT], script: ScriptInfo, argv: list[str] | None, fast_preset: dict[str, Any] | None = None
) -> ArgsT:
    """Flags that are absent from `argv` come from the preset, or else with --resume from the saved run."""
    argv = normalize_argv(sys.argv[1:] if argv is None else argv, args_class)

    @dataclass(kw_only=True)
    class ArgsWithPreset(args_class):  # type: ignore[valid-type, misc]
        preset: Literal["fast"] | None = None  # other defaults, to reach a good score sooner; explicit flags override

    parser_class: Any = args_class if fast_preset is None else ArgsWithPreset
    explicit = tyro.cli(parser_class, args=argv, description=args_class.__doc__)

    defaults = asdict(args_class())
    if explicit.resume is not None:
        run_directory = Path(explicit.resume).expanduser()
        saved_flags = read_resumable_config(run_directory, script)["args"]
        if saved_flags.get("async_envs"):  # before format 3, each env had a worker, which its simulator may need
            saved_flags.setdefault("num_workers", saved_flags["num_envs"])
        defaults = merge_saved_flags(defaults, saved_flags)
        if not any(word.startswith(("--env-id", "--env_id")) for word in argv):
            require_trusted_env_id(defaults["env_id"], run_directory)
        if not any(word.startswith(("--env-wrappers", "--env_wrappers")) for word in argv):
            require_trusted_wrappers(defaults.get("env_wrappers", ()), run_directory)
    if fast_preset is not None and explicit.preset:
        preset = fast_preset | {"exp_name": f"{args_class.exp_name}_fast"}
        if explicit.resume is not None:  # a resumed run keeps its budget and its name
            preset = {name: value for name, value in preset.items() if name not in ("total_timesteps", "exp_name")}
        defaults |= preset
    parsed = tyro.cli(parser_class, args=argv, default=parser_class(**defaults))
    return args_class(**{name: getattr(parsed, name) for name in defaults})
