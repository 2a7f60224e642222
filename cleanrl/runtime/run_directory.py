"""The run directory: its name, lock, config.json, source snapshots and the results of earlier budgets."""

import itertools
import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from cleanrl.runtime.args import RunArgs, ScriptInfo, format_flag
from cleanrl.runtime.errors import UsageError, require, translate_errors
from cleanrl.runtime.files import TEMPORARY_PREFIX, ArrayFile, require_known_format, write_atomically
from cleanrl.runtime.policy import POLICY_FILE
from cleanrl.runtime.redaction import redact_flags
from cleanrl.runtime.references import is_anonymous

CONFIG_FILE = "config.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
SUMMARY_FILE = "summary.json"
# Flags that do not affect what is learned, and so may change on a resume.
OPERATIONAL_FLAGS = re.compile(
    "total_timesteps|resume|runs_dir|cuda.*|async_envs|num_workers|log_info|track|wandb_.*|capture_video|eval_.*"
    "|checkpoint_frequency|coordinator|num_processes|process_id|connect_timeout"
)


def sanitize_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[:200]


def create_run_directory(args: RunArgs) -> Path:
    name = sanitize_file_name(f"{args.env_id}__{args.exp_name}")
    with translate_errors(f"cannot use {args.runs_dir}: check --runs-dir", OSError):
        Path(args.runs_dir).mkdir(parents=True, exist_ok=True)
        for timestamp in itertools.count(int(time.time())):
            directory = Path(args.runs_dir, f"{name}__{args.seed}__{timestamp}")
            with suppress(FileExistsError):
                directory.mkdir()
                break
    return directory


def acquire_lock(directory: Path) -> BaseFileLock:
    """On a file system without flock, the lock is the existence of the file, which a killed process leaves behind."""
    lock = FileLock(directory / ".lock", blocking=False)
    with translate_errors(f"cannot lock {directory}: check its permissions, or choose another file system", OSError):
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(f"another process is using {directory}: if none is, delete {lock.lock_file}") from None
    return lock


def read_resumable_config(directory: Path, script: ScriptInfo) -> dict[str, Any]:
    message = f"--resume needs a run directory with a valid {CONFIG_FILE}, not {directory}"
    with translate_errors(message, OSError, LookupError, TypeError, ValueError):
        config = json.loads((directory / CONFIG_FILE).read_bytes())
        require_known_format(config, directory)
        name = config["script"]["name"]
        require(name == script["name"], f"{directory} was written by {name}.py: resume it with that script")
        require("run_id" in config and "env_kwargs" in config["args"], message)
    return config


def is_run_finished(directory: Path, config: dict[str, Any]) -> bool:
    """In format 1, summary.json can be that of an earlier, smaller budget."""
    with suppress(FileNotFoundError):
        return json.loads((directory / SUMMARY_FILE).read_bytes())["global_step"] >= config["args"]["total_timesteps"]
    return False


def require_same_flags(args: RunArgs, saved_flags: dict[str, Any]) -> None:
    """Compare with the checkpoint's flags, not those of config.json, which can have been edited."""
    flags = redact_flags(args.to_json())
    if is_anonymous(saved_flags["env_id"]):  # the user names that env in another way now
        del flags["env_id"]
    for name, saved_value in (type(args)().to_json() | redact_flags(saved_flags)).items():
        if not OPERATIONAL_FLAGS.fullmatch(name) and flags.get(name, saved_value) != saved_value:
            remedy = f"omit the flag, and undo any edit to {CONFIG_FILE}"
            raise UsageError(f"{format_flag(name)} contradicts the saved run, which has {saved_value}: {remedy}")


def remove_temporary_files(directory: Path) -> None:
    """Remove what a killed process left of an atomic write."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def save_source(directory: Path, source_path: Path, global_step: int) -> Path | None:
    """Copy the script, unless the latest copy equals it. Returns that earlier copy if it differs.

    The suffix .txt keeps a copy from being imported.
    """
    copies = sorted(directory.glob("source-*.py.txt"), key=lambda path: list(map(int, re.findall(r"\d+", path.name))))
    source = source_path.read_bytes()
    if copies and copies[-1].read_bytes() == source:
        return None
    with write_atomically(directory / f"source-{len(copies)}-step-{global_step}.py.txt") as temporary_path:
        temporary_path.write_bytes(source)
    return copies[-1] if copies else None


def archive_finished_budget(directory: Path) -> None:
    """Before a finished run trains further, keep its policy and summary under names that include their step."""
    summary_path = directory / SUMMARY_FILE
    if not summary_path.exists():
        return
    with translate_errors(f"{summary_path} is corrupt: delete it", OSError, LookupError, TypeError, ValueError):
        step = int(json.loads(summary_path.read_bytes())["global_step"])
    with suppress(UsageError):  # there is no readable policy
        if ArrayFile(directory / POLICY_FILE, "").config["global_step"] == step:
            with write_atomically(directory / f"policy-{step}.safetensors") as temporary_path:
                shutil.copyfile(directory / POLICY_FILE, temporary_path)
    summary_path.replace(directory / f"summary-{step}.json")
