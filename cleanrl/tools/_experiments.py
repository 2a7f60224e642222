"""The one definition of comparable runs: same env, script, name, budget and learning flags, and distinct seeds."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from cleanrl.runtime.errors import require
from cleanrl.runtime.run_directory import OPERATIONAL_FLAGS
from cleanrl.tools._curves import Curve

# Flags that do not make a run another experiment.
INCIDENTAL_FLAGS = re.compile(
    f"(?!total_timesteps)({OPERATIONAL_FLAGS.pattern})"
    "|seed|env_id|env_kwargs|env_wrappers|exp_name|torch_deterministic|save_model"
)
# Flags that older runs do not record, at the values that those runs behave as having.
ADDED_FLAG_DEFAULTS = {"anneal_lr": False, "initial_std": 1.0, "layer_norm": False, "overlap": False, "init_from": None}


def get_settings(curve: Curve) -> dict[str, Any]:
    flags = {name: value for name, value in curve.args.items() if not INCIDENTAL_FLAGS.fullmatch(name)}
    is_fine_tuned = bool(flags.get("init_from"))  # each seed can start from another run
    return ADDED_FLAG_DEFAULTS | flags | {"script": curve.source.get("script"), "init_from": is_fine_tuned}


def find_differing_settings(curves: list[Curve]) -> list[str]:
    """The settings that tell these runs apart. A flag that only one of two scripts has is implied by `script`."""
    by_script = defaultdict(list)
    for settings in map(get_settings, curves):
        by_script[settings["script"]].append(settings)
    names = {"script"} if len(by_script) > 1 else set()
    for members in by_script.values():
        names |= {name for name in set().union(*members) if len({str(member.get(name)) for member in members}) > 1}
    return sorted(names)


def select_experiments(curves: list[Curve], patterns: Sequence[str]) -> list[Curve]:
    """The runs whose `exp_name` equals or matches one of the shell-style patterns; without patterns, all."""
    names = sorted({curve.args["exp_name"] for curve in curves})
    selected_names = set() if patterns else set(names)
    for pattern in patterns:
        matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        require(matches, f"no experiment matches {pattern}: there are {', '.join(names)}")
        selected_names.update(matches)
    return [curve for curve in curves if curve.args["exp_name"] in selected_names]


def select_one_run_per_seed(curves: list[Curve]) -> list[Curve]:
    """Of a seed's copies and repetitions, keep the one with the most steps."""
    ordered = sorted(curves, key=lambda curve: curve.steps[-1])
    by_seed = {curve.args["seed"]: curve for curve in ordered}
    return [by_seed[seed] for seed in sorted(by_seed)]


def group_experiments(curves: list[Curve]) -> dict[str, dict[str, list[Curve]]]:
    """Curves by env, then by experiment. Labels show how runs with one name differ, and which are unfinished."""
    by_name = defaultdict(list)
    for curve in curves:
        kwargs = json.dumps(curve.args["env_kwargs"], sort_keys=True) if curve.args["env_kwargs"] else ""
        env = " ".join(filter(None, [curve.args["env_id"], kwargs, *curve.args.get("env_wrappers", ())]))
        by_name[env, curve.args["exp_name"]].append(curve)
    groups: dict[str, dict[str, list[Curve]]] = defaultdict(dict)
    for (env, name), members in sorted(by_name.items()):
        differing_names = find_differing_settings(members)
        by_label = defaultdict(list)
        for curve in sorted(members, key=lambda curve: not curve.finished):
            settings = get_settings(curve)
            label = " ".join([name, *(f"{flag}={settings.get(flag)}" for flag in differing_names)])
            by_label[label if curve.finished else f"{label} (unfinished)"].append(curve)
        groups[env] |= {label: select_one_run_per_seed(runs) for label, runs in by_label.items()}
    repeat_count = len(curves) - sum(len(runs) for experiments in groups.values() for runs in experiments.values())
    if repeat_count:
        print(f"Skipped {repeat_count} of {len(curves)} runs that repeat another's flags and seed.", file=sys.stderr)
    return groups
