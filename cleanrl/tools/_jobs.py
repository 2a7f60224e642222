"""One env and seed of a sweep. Its directory alone determines whether to start it, resume it or skip it."""

import errno
import json
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

from cleanrl.runtime.args import parse_literal
from cleanrl.runtime.errors import translate_errors
from cleanrl.runtime.redaction import REDACTED, find_secrets
from cleanrl.runtime.run_directory import CHECKPOINT_FILE, CONFIG_FILE, SUMMARY_FILE
from cleanrl.tools._machine import describe_hardware

with translate_errors("cleanrl benchmark needs Linux or macOS", ImportError):
    import fcntl


def try_lock(file: TextIO) -> bool:
    """False while another process holds the lock. Without flock, only the run directory's own lock applies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True


def redact_word(word: str) -> str:
    """A word of a command line, without the value of --env-kwargs if that holds credentials."""
    flag, brace, value = word.partition("{")
    with suppress(ValueError):
        if any(find_secrets(parse_literal(brace + value))):
            return flag + REDACTED
    return word


@dataclass(frozen=True)
class Job:
    words: tuple[str, ...]  # the command, without the env and the seed
    env_id: str
    seed: int
    sweep_directory: Path
    working_directory: Path
    commit: str | None

    def __str__(self) -> str:
        return f"{self.env_id} seed {self.seed}"

    @property
    def directory(self) -> Path:
        return self.sweep_directory / f"{quote(self.env_id, safe='')}__{self.seed}"

    @property
    def log_path(self) -> Path:
        return self.directory / "output.log"

    def find_runs_with(self, name: str) -> list[Path]:
        return sorted(path.parent for path in self.directory.glob(f"*[0-9]/{name}"))

    def is_finished(self) -> bool:
        return bool(self.find_runs_with(SUMMARY_FILE))

    def get_command(self) -> list[str]:
        if saved := self.find_runs_with(CHECKPOINT_FILE):
            return [*self.words, "--resume", str(saved[-1])]
        return [*self.words, "--env-id", self.env_id, "--seed", str(self.seed), "--runs-dir", str(self.directory)]

    def read_last_line(self) -> str:
        with suppress(OSError), self.log_path.open("rb") as log:
            log.seek(max(0, self.log_path.stat().st_size - 2000))
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return ""

    def get_progress(self) -> float:
        """The fraction of its steps that the run has reported."""
        return int(found[1]) / 100 if (found := re.match(r" *(\d+)%", self.read_last_line())) else 0

    def run(self, environment: dict[str, str], should_stop: Callable[[], bool]) -> str | None:
        """Train until done, or until `should_stop()`. Returns what went wrong, if anything did."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("a") as log:
            # The script inherits this lock with its output. If it outlives its launcher, the next one waits for it.
            while not should_stop() and not try_lock(log):
                time.sleep(0.2)
            if should_stop() or self.is_finished():
                return None
            self.prepare_launch()
            command = self.get_command()
            print("$", shlex.join(map(redact_word, command)), file=log, flush=True)
            process = subprocess.Popen(
                command, cwd=self.working_directory, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                while process.poll() is None and not should_stop():
                    time.sleep(0.1)
            finally:
                process.terminate()  # asks it to save
                status = process.wait()
        if status < 0:
            return f"killed by signal {-status}"
        return self.read_last_line() if status else None if self.is_finished() else "the command wrote no finished run"

    def prepare_launch(self) -> None:
        """Set aside runs that cannot be resumed, so that no seed counts twice, and record what this start runs on."""
        for run in set(self.find_runs_with(CONFIG_FILE)) - set(self.find_runs_with(CHECKPOINT_FILE)):
            run.rename(f"{run}.abandoned")
        with (self.directory / "launches.jsonl").open("a") as launches:
            print(json.dumps({"commit": self.commit, "hardware": describe_hardware()}), file=launches)
