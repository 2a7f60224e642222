"""Writing a tool's output file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cleanrl.runtime.errors import require
from cleanrl.runtime.files import write_atomically


@contextmanager
def write_output(path: Path, *suffixes: str) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only on success."""
    path = path.expanduser()
    require(path.suffix.lower() in suffixes, f"--output must end in {' or '.join(suffixes)}, not {path.name}")
    with write_atomically(path) as temporary_path:
        yield temporary_path
    print("Wrote", path)
