"""Finding run directories, and reading and writing their learning curves."""

import json
import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from cleanrl.runtime.episode_info import SUCCESS_TAG
from cleanrl.runtime.errors import UsageError, require, translate_errors
from cleanrl.runtime.files import require_known_format
from cleanrl.runtime.logger import compute_record_checksum
from cleanrl.runtime.redaction import redact_flags
from cleanrl.runtime.run_directory import CONFIG_FILE, is_run_finished

EXACT_POINT_COUNT = 100  # the last points, which a compact curve keeps unchanged
RETURN_TAG = "charts/episodic_return"
CURVE_SUFFIX = ".curve.json"


@dataclass
class Curve:
    args: dict[str, Any]
    steps: np.ndarray
    seconds: np.ndarray  # of training, without the time between a stop and its resume
    values: np.ndarray
    source: dict[str, Any] = field(default_factory=dict)  # the run's id, script, versions, commits and hardware
    thinned: bool = False  # all but the last EXACT_POINT_COUNT points are means of several
    finished: bool = True
    successes: list[float] = field(default_factory=list)  # the points of the tag's success rate, if the env has one


def find_runs(paths: list[Path]) -> list[Path]:
    """The run directories and compact curves at or below these paths."""
    require(paths, "name one or more run directories, or a directory that holds some")
    runs: set[Path] = set()
    for path in map(Path.expanduser, paths):
        found = {log.parent for log in path.rglob("events.out.tfevents.*") if log.with_name(CONFIG_FILE).is_file()}
        found = {run.resolve() for run in found if run == path or run.suffix != ".abandoned"}
        found |= {file.resolve() for file in [path, *path.rglob("*")] if file.name.endswith(CURVE_SUFFIX)}
        require(found, f"there is no run in {path}: give a run directory, or a directory that holds some")
        runs |= found
    return sorted(runs)


def read_records(path: Path) -> Iterator[bytes]:
    """The records of a TensorBoard file. An incomplete last one is dropped, also if a crash padded it with zeros."""
    data = path.read_bytes()
    written_size = len(data.rstrip(b"\0"))
    offset = 0
    while offset + 12 <= written_size:
        size, header_checksum = struct.unpack_from("<QI", data, offset)
        end = offset + 16 + size
        record = data[offset + 12 : end - 4]
        has_valid_header = compute_record_checksum(data[offset : offset + 8]) == header_checksum
        if not has_valid_header or struct.pack("<I", compute_record_checksum(record)) != data[end - 4 : end]:
            if has_valid_header and end > written_size:
                return
            raise ValueError(f"checksum mismatch at byte {offset} of {path.name}")
        yield record
        offset = end


def read_points(run: Path, tags: set[str]) -> dict[str, list[tuple[int, float, float]]]:
    """The (step, seconds, value) of each point, by tag."""
    points: dict[str, list[tuple[int, float, float]]] = {tag: [] for tag in tags}
    timeline = [(0, 0.0)]  # the (step, seconds) of every event
    tag_pattern = re.compile(b"|".join(re.escape(tag.encode()) for tag in tags))
    for path in sorted(run.glob("events.out.tfevents.*")):
        time_origin = 0.0
        for record in read_records(path):
            event = Event.FromString(record)
            if event.HasField("session_log"):  # a start or a resume, which discards what lay past its checkpoint
                points = {tag: [point for point in points[tag] if point[0] < event.step] for tag in tags}
                timeline = [entry for entry in timeline if entry[0] < event.step]
                time_origin = event.wall_time - timeline[-1][1]
            elif time_origin:
                timeline.append((event.step, event.wall_time - time_origin))
                for value in event.summary.value if tag_pattern.search(record) else ():
                    if value.tag in tags:
                        points[value.tag].append((*timeline[-1], value.simple_value))
    return points


def read_curve(run: Path, tag: str) -> Curve:
    error_types = OSError, DecodeError, LookupError, TypeError, ValueError
    with translate_errors(f"{run} is corrupt or unreadable: restore it", *error_types):
        config = json.loads((run / CONFIG_FILE).read_bytes())
        require_known_format(config, run)
        success_tag = "eval/success_rate" if tag.startswith("eval/") else SUCCESS_TAG
        points = read_points(run, {tag, success_tag})
        steps, seconds, values = np.array(points[tag]).reshape(-1, 3).T
        successes = [value for *_, value in points[success_tag]]
        source = {"run_id": config["run_id"], "script": config["script"]["name"], "versions": config["versions"]}
        launches_path = run.with_name("launches.jsonl")  # `cleanrl benchmark` adds a line at each start
        lines = launches_path.read_text().splitlines() if launches_path.exists() else []
        launches = [json.loads(line) for line in lines if line.strip()]
        source |= {key: sorted({launch[key] for launch in launches if launch[key]}) for key in ("commit", "hardware")}
        flags = redact_flags(config["args"])
        return Curve(flags, steps, seconds, values, source, finished=is_run_finished(run, config), successes=successes)


def write_compact_curve(curve: Curve, tag: str, path: Path) -> None:
    """A few kilobytes: the last points unchanged, and before them the means over each hundredth of the steps."""
    points = np.c_[curve.steps, curve.seconds, curve.values]
    bins = curve.steps[:-EXACT_POINT_COUNT] * 100 // curve.steps[-1]
    means = [points[:-EXACT_POINT_COUNT][bins == index].mean(0) for index in np.unique(bins)]
    steps, seconds, values = np.array([*means, *points[-EXACT_POINT_COUNT:]]).T
    flags = {name: value for name, value in curve.args.items() if not re.fullmatch("runs_dir|resume|wandb_.*", name)}
    if flags.get("init_from"):
        flags["init_from"] = Path(flags["init_from"]).name
    content = {
        "format_version": 1,
        "tag": tag,
        "source": curve.source,
        "args": flags,
        "steps": steps.astype(int).tolist(),
        "seconds": seconds.round(2).tolist(),
        "values": [float(f"{value:.6g}") for value in values],
        "thinned": curve.thinned or len(steps) < len(points),
        "finished": curve.finished,
    }
    if curve.successes:
        content["successes"] = curve.successes[-EXACT_POINT_COUNT:]
    lines = (f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in content.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def read_compact_curve(path: Path, tag: str) -> Curve:
    with translate_errors(f"{path} is corrupt or unreadable: restore it", OSError, LookupError, TypeError, ValueError):
        content = json.loads(path.read_bytes())
        require_known_format(content, path)
        columns = np.array([content[key] if content["tag"] == tag else [] for key in ("steps", "seconds", "values")])
        flags = redact_flags(content["args"])
        # Without the key, a run counts as finished if its last point is within two intervals of its budget.
        last_steps = [0, *content["steps"]][-EXACT_POINT_COUNT:]
        is_near_budget = last_steps[-1] + 2 * int(np.diff(last_steps).max()) >= flags["total_timesteps"]
        finished = content.get("finished", is_near_budget)
        steps, seconds, values = columns
        successes = content.get("successes", [])
        source = content["source"]
        require("run_id" in source, f"{path} has no run_id in its source: restore it")
        return Curve(flags, steps, seconds, values, source, content["thinned"], finished, successes)


def read_curves(paths: list[Path], tag: str) -> list[Curve]:
    """The curves of all readable runs that have logged this tag. The others are reported on stderr."""
    curves = []
    errors = []
    for run in find_runs(paths):
        try:
            curves.append(read_curve(run, tag) if run.is_dir() else read_compact_curve(run, tag))
        except UsageError as error:
            errors.append(error)
    if not curves:
        raise errors[0]
    complete_ids = {curve.source["run_id"] for curve in curves if len(curve.steps) and not curve.thinned}
    curves = [curve for curve in curves if not (curve.thinned and curve.source["run_id"] in complete_ids)]
    found = [curve for curve in curves if len(curve.steps)]
    for skipped_error in errors:
        print(f"Skipped: {skipped_error}", file=sys.stderr)
    require(found, f"none of these runs has logged {tag} yet: check the name, or let them run longer")
    if len(found) < len(curves):
        print(f"Skipped {len(curves) - len(found)} of {len(curves)} runs with no {tag} yet.", file=sys.stderr)
    return found
