"""However a run ends, its directory resumes, and its policy is not older than its checkpoint."""

import errno
import os
import signal
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import (
    find_differences,
    for_both_backends,
    for_runtime,
    get_only_run,
    make_short_argv,
    read_checkpoint,
    read_reproducible_scalars,
    resume,
    train,
    wait_until,
)

from cleanrl import load_policy

FLAGS = dict(env_id="irregular_envs:InjectedFault-v0", normalize_obs=True, checkpoint_frequency=25)


def draw_step(*labels):
    return int(np.random.default_rng(zlib.crc32(str(labels).encode())).integers(2, 120))


def assert_resumable(script, expected_step=None):
    directory = get_only_run()
    checkpoint_step = read_checkpoint(directory)["envs/global_step"]
    assert load_policy(directory).config["global_step"] >= checkpoint_step
    assert expected_step in (None, checkpoint_step)
    assert resume(script, directory).summary["global_step"] == 120
    return directory


@pytest.fixture(autouse=True)
def reset_sighup_handler():
    """pytest itself may run under nohup, which ignores SIGHUP."""
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous_handler)


@for_both_backends
@pytest.mark.parametrize("trial", range(2))
@pytest.mark.parametrize("fault", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "exception", "subprocess"])
def test_signal_or_env_failure_saves_the_last_complete_step(script, fault, trial, monkeypatch):
    step = draw_step(script.__name__, fault, trial)
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", fault)
        patch.setenv("FAULT_STEP", str(step))
        error_types = {"exception": ConnectionError, "SIGINT": KeyboardInterrupt, "subprocess": KeyboardInterrupt}
        with pytest.raises(error_types.get(fault, SystemExit)) as ending:
            train(script, **FLAGS)
    assert fault in error_types or ending.value.code == 128 + getattr(signal, fault)
    directory = assert_resumable(script, step if fault.startswith("SIG") else step - 1)
    if fault.startswith("SIG"):
        assert not find_differences(directory, train(script, **FLAGS).directory)


@for_both_backends
@pytest.mark.parametrize("trial", range(3))
@pytest.mark.parametrize("recovers", [False, True])
def test_failed_writes_do_not_end_training(script, trial, recovers, capsys):
    first_step = min(draw_step(script.__name__, trial), 90)
    rng = np.random.default_rng(trial)
    is_disk_full = False

    def fill_disk(run):
        nonlocal is_disk_full
        is_disk_full = first_step <= run.envs.global_step < (110 if recovers else 999)

    def sync_file(file, fsync=os.fsync):
        if is_disk_full and (Path(file.name).stat().st_size > 5000 or rng.random() < 0.3):  # no checkpoint fits
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(file)

    with mock.patch("os.fsync", sync_file), suppress(script.RunError):
        train(script, step_hook=fill_disk, **FLAGS)
    assert "Training continues" in capsys.readouterr().out
    assert (get_only_run() / "summary.json").exists() == recovers
    assert not find_differences(assert_resumable(script), train(script, **FLAGS).directory)


@for_runtime
def test_events_that_a_full_disk_rejects_are_written_later(script):
    def fill_disk(run):
        writer = run.event_writer
        if run.envs.global_step == 30:
            writer.file = mock.Mock(wraps=writer.file, **{"write.side_effect": OSError(errno.ENOSPC, "")})
        if run.envs.global_step == 90:
            writer.file.write.side_effect = None

    result = train(script, step_hook=fill_disk)
    assert read_reproducible_scalars(result.directory) == read_reproducible_scalars(train(script).directory)


@for_both_backends
def test_closed_stdout_saves_and_exits(script):
    program = f"""
from {script.__name__} import parse_args, train
def report_now(run):
    if run.envs.global_step == 70:
        run.progress.next_report_time = 0
train(parse_args(), report_now)"""
    command = [sys.executable, "-c", program, *make_short_argv(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)
    assert_resumable(script, 70)


@pytest.mark.skipif(sys.platform != "linux", reason="the deadlock relies on glibc's mutex")
@pytest.mark.parametrize(("script", "fault"), [("td3", "sleep"), ("ppo_jax", "native_block")], indirect=["script"])
def test_second_signal_ends_a_blocked_step(script, fault):
    command = [sys.executable, script.__file__, *make_short_argv(script, **FLAGS)]
    with subprocess.Popen(command, env=os.environ | {"FAULT": fault, "FAULT_STEP": "67"}) as process:
        try:
            wait_until(Path("blocked").exists)
            process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.terminate()
            assert process.wait(60) == 143
        finally:
            process.kill()
    assert_resumable(script, 66)


@for_runtime
def test_ignored_sighup_stays_ignored(script, monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setenv("FAULT", "SIGHUP")
    monkeypatch.setenv("FAULT_STEP", "50")
    assert train(script, **FLAGS).summary["global_step"] == 120  # as under nohup
