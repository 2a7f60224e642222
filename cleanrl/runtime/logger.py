"""Logging to TensorBoard and Weights & Biases, and reporting progress."""

import json
import os
import struct
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tqdm import tqdm

from cleanrl.runtime.args import RunArgs
from cleanrl.runtime.errors import translate_errors
from cleanrl.runtime.redaction import find_secrets, redact_flags

WANDB_KILLED = 255  # the exit code with which the W&B client reports an interrupted run


def compute_record_checksum(data: bytes) -> int:
    """The masked CRC-32C of TensorBoard's record format."""
    checksum = google_crc32c.value(data)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


class EventWriter:
    """Appends to a TensorBoard file. Records that a full disk rejects stay in memory until a write succeeds."""

    def __init__(self, directory: Path, global_step: int, flags: dict[str, Any]) -> None:
        self.path = directory / f"events.out.tfevents.{time.time_ns()}"
        self.file = self.path.open("wb", buffering=0)
        self.unwritten = bytearray()
        self.write_event(0, file_version="brain.Event:2")
        self.write_event(global_step + 1, session_log={"status": "START"})  # discards the points past the checkpoint
        text = {"dtype": "DT_STRING", "string_val": [f"```\n{json.dumps(flags, indent=2)}\n```".encode()]}
        value = {"tag": "hyperparameters", "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self.write_event(global_step, summary={"value": [value]})

    def write_event(self, step: int, **content: Any) -> None:
        data = Event(wall_time=time.time(), step=step, **content).SerializeToString()
        for part in struct.pack("<Q", len(data)), data:
            self.unwritten += part + struct.pack("<I", compute_record_checksum(part))
        self.flush()

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.write_event(step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def flush(self) -> None:
        with suppress(OSError):
            while self.unwritten:
                del self.unwritten[: self.file.write(self.unwritten)]

    def close(self) -> None:
        self.flush()
        self.file.close()
        if self.unwritten:
            print_message(f"Cannot write the last {len(self.unwritten)} bytes of {self.path}: check the disk.")


@contextmanager
def track_with_wandb(args: RunArgs, run_id: str, versions: dict[str, str]) -> Iterator[Any]:
    """Yield the W&B run, and end it as finished, killed or failed."""
    with translate_errors("--track needs the wandb extra, and `wandb login` or WANDB_MODE=offline", Exception):
        import wandb

        argv = sys.argv
        if any(find_secrets(args.env_kwargs)):
            sys.argv = argv[:1]  # W&B uploads the command line
        try:
            config = redact_flags(args.to_json()) | {"versions": versions}
            options: Any = {"entity": args.wandb_entity, "project": args.wandb_project_name, "resume": "allow"}
            wandb_run = wandb.init(id=run_id, config=config, allow_val_change=True, **options)
        finally:
            sys.argv = argv
    wandb_run.define_metric("*", step_metric="global_step")
    exit_code = 1
    try:
        yield wandb_run
        exit_code = 0
    except SystemExit, KeyboardInterrupt:
        exit_code = WANDB_KILLED
        raise
    finally:
        wandb_run.finish(exit_code=exit_code)


def print_message(message: str) -> bool:
    """Print above the progress bar. Returns False if stdout has closed, and then discards all further output."""
    try:
        tqdm.write(message)
        sys.stdout.flush()
    except OSError, ValueError:
        with suppress(OSError, ValueError), open(os.devnull, "w") as null_device:
            os.dup2(null_device.fileno(), sys.stdout.fileno())
        return False
    return True


class ProgressReporter:
    """A progress bar on a terminal, and otherwise a line every ten seconds."""

    def __init__(self, global_step: int, total_steps: int) -> None:
        self.first_step = global_step
        self.total_steps = total_steps
        self.start_time = time.monotonic()
        self.bar = tqdm(total=total_steps, initial=global_step, unit="step", disable=None)
        self.interval = 10 if self.bar.disable else 0.2
        self.next_report_time = self.start_time + self.interval
        self.recent_returns = deque[float](maxlen=10)

    def get_steps_per_second(self, global_step: int) -> float:
        return (global_step - self.first_step) / (time.monotonic() - self.start_time)

    def report(self, global_step: int) -> bool:
        """Returns False if stdout has closed."""
        now = time.monotonic()
        self.next_report_time = now + self.interval
        status = f"return {np.mean(self.recent_returns):.5g}" if self.recent_returns else ""
        if self.bar.disable:
            options: Any = {"ncols": 0, "unit": "step", "postfix": status, "initial": self.first_step}
            return print_message(tqdm.format_meter(global_step, self.total_steps, now - self.start_time, **options))
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(min(global_step, self.total_steps) - self.bar.n)
        return True

    def close(self, global_step: int) -> None:
        self.bar.update(min(global_step, self.total_steps) - self.bar.n)
        self.bar.close()
