"""The error hierarchy, and the checks that raise it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import numpy as np


class RunError(Exception):
    """An error that the user can correct. The command line prints it as one line, without a traceback."""


class UsageError(RunError, ValueError):
    """An invalid flag, path, file or value."""


class EnvError(RunError):
    """An env violated Gymnasium's API, returned a non-finite value, or its worker process exited."""


class DivergenceError(RunError):
    """A loss, an action or a weight is not finite."""


class WriteError(RunError):
    """A file could not be written."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_finite(step: int, values: Mapping[str, np.ndarray | float]) -> None:
    for name, value in values.items():
        is_finite = np.isfinite(np.asarray(value))
        if np.count_nonzero(is_finite) < is_finite.size:
            raise DivergenceError(f"step {step}: {name} is not finite: normalize, or lower the learning rate")


@contextmanager
def translate_errors(
    message: str, *error_types: type[Exception], to_type: type[RunError] = UsageError
) -> Iterator[None]:
    """Re-raise `error_types` as a `to_type` whose text starts with `message`."""
    try:
        yield
    except RunError:
        raise
    except error_types as error:
        raise to_type(f"{message} ({error})") from None


def require_extra(name: str) -> AbstractContextManager[None]:
    """Translate an ImportError into the command that installs the optional dependency group `name`."""
    message = f'this needs the {name} extra: run pip install ".[{name}]" in the project directory'
    return translate_errors(message, ImportError)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Convert a RunError to one line on stderr and exit status 1, and Ctrl-C to exit status 130."""
    try:
        yield
    except RunError as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)
