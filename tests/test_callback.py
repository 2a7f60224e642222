"""train(args, callback=...), and Ctrl-C in a Python session."""

import signal

import pytest
from helpers import find_differences, for_runtime, get_only_run, read_checkpoint, resume, slow_except, train

from cleanrl import load_policy


@for_runtime
def test_callback_gets_each_evaluation_and_can_stop_a_resumable_run(script):
    seen = []
    finished = train(script, eval_frequency=50, options=dict(callback=seen.append))
    assert [summary["global_step"] for summary in seen] == [50, 100, 120] and seen[-1] == finished.summary

    stopped = train(script, eval_frequency=50, options=dict(callback=lambda summary: summary["global_step"] == 100))
    assert stopped.summary == seen[1] | {"run_dir": str(stopped.directory), "stopped_early": True}
    assert load_policy(stopped.directory).config["global_step"] == 100
    assert not find_differences(finished.directory, resume(script, stopped.directory, eval_frequency=0).directory)


@slow_except("ppo")
def test_every_script_stops_at_the_callbacks_request(script):
    assert train(script, eval_frequency=50, options=dict(callback=lambda _: True)).summary["global_step"] == 50


@for_runtime
def test_exception_in_the_callback_saves_and_propagates(script):
    with pytest.raises(ZeroDivisionError):
        train(script, eval_frequency=50, options=dict(callback=lambda _: 1 / 0))
    assert read_checkpoint(get_only_run())["envs/global_step"] == 50


@for_runtime
def test_ctrl_c_saves_and_raises_keyboard_interrupt(script):
    def interrupt(run):
        if run.envs.global_step == 61:
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(script, step_hook=interrupt)
    assert read_checkpoint(get_only_run())["envs/global_step"] == 61 and signal.getsignal(signal.SIGINT) is handler
