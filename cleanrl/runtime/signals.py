"""Turning signals into a request to save and stop, and ending a process whose env is blocked."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
    if hasattr(signal, name)
]
BLOCKED_ENV_TIMEOUT = 1.0  # seconds after a second signal


def make_signal_exception(number: int) -> BaseException:
    """Ctrl-C stays a KeyboardInterrupt, which a notebook expects. The command line turns it into status 130."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class StopRequest:
    """The first signal asks the run to stop after the current step. The second also interrupts a blocked env.

    A second signal does not interrupt an update or a save, because launchers and shells often deliver one signal twice.
    The exception is a second Ctrl-C.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self.interrupts_env = False

    @contextmanager
    def handle_signals(self, is_env_active: Callable[[], bool], save: Callable[[], None]) -> Iterator[None]:
        def on_signal(number: int, frame: FrameType | None) -> None:
            if self.interrupts_env:
                if is_env_active():
                    raise make_signal_exception(self.signal_number)
            elif number == signal.SIGINT == self.signal_number:
                raise KeyboardInterrupt
            self.signal_number = self.signal_number or number

        if threading.current_thread() is not threading.main_thread():  # only that one can install handlers
            yield
            return
        with ExitStack() as stack:
            for number in STOP_SIGNALS:
                previous_handler = signal.getsignal(number)
                is_default = previous_handler is signal.SIG_DFL  # nohup, or the caller, may have claimed the others
                if is_default or (number in (signal.SIGINT, signal.SIGTERM) and previous_handler is not None):
                    stack.callback(signal.signal, number, signal.signal(number, on_signal))
            # A Python handler cannot run while native code blocks, but the wakeup socket still receives each signal.
            receiver, sender = socket.socketpair()
            sender.setblocking(False)
            has_ended = threading.Event()
            watchdog = threading.Thread(target=self.watch_env, args=(receiver, has_ended, is_env_active, save))
            watchdog.start()
            stack.callback(receiver.close)
            stack.callback(watchdog.join)
            stack.callback(sender.close)
            stack.callback(has_ended.set)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
            yield

    def watch_env(
        self,
        receiver: socket.socket,
        has_ended: threading.Event,
        is_env_active: Callable[[], bool],
        save: Callable[[], None],
    ) -> None:
        received: list[int] = []
        while len(received) < 2:
            data = receiver.recv(64)
            if not data:
                return
            received += [number for number in data if number in STOP_SIGNALS]
        self.signal_number = self.signal_number or received[0]
        while not has_ended.wait(BLOCKED_ENV_TIMEOUT):
            if not is_env_active():
                continue
            if self.interrupts_env or not hasattr(signal, "pthread_kill"):  # blocked in native code
                save()
                os._exit(128 + self.signal_number)
            self.interrupts_env = True  # the exception lets the envs close
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
