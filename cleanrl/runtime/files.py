"""Atomic writes, and the checksummed array container that policies and checkpoints use."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from cleanrl.runtime.errors import WriteError, require, translate_errors

FORMAT_VERSION = 3
TEMPORARY_PREFIX = ".tmp"


def require_known_format(config: dict[str, Any], path: Path) -> None:
    version = config["format_version"]
    require(version <= FORMAT_VERSION, f"{path} has format {version}, which is newer than this package: upgrade it")


@contextmanager
def write_atomically(path: Path, is_private: bool = False) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` on success. A crash or a full disk leaves `path` unchanged."""
    message = f"cannot write {path}: check the directory and the disk"
    with translate_errors(message, OSError, SafetensorError, to_type=WriteError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as directory:
            temporary_path = Path(directory, f"file{path.suffix.lower()}").resolve()
            temporary_path.touch()
            default_mode = temporary_path.stat().st_mode  # follows the umask, which safetensors ignores
            yield temporary_path
            temporary_path.chmod(0o600 if is_private else default_mode)
            with temporary_path.open("r+b") as file:
                os.fsync(file)
            temporary_path.replace(path)


def write_json(path: Path, content: dict[str, Any], is_private: bool = False) -> None:
    with write_atomically(path, is_private) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2))


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], config: dict[str, Any]) -> None:
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    checksums = {name: zlib.crc32(array.data) for name, array in contiguous_arrays.items()}
    metadata = {"config": json.dumps(config), "crc32": json.dumps(checksums)}
    with write_atomically(path) as temporary_path:
        save_file(contiguous_arrays, temporary_path, metadata)


class ArrayFile(Mapping[str, np.ndarray]):
    """A file from `write_arrays`. Each array is read, and its checksum verified, when it is accessed."""

    def __init__(self, path: Path, error_message: str) -> None:
        self.path = path
        self.error_message = error_message
        with translate_errors(error_message, OSError, SafetensorError, LookupError, TypeError, ValueError):
            self.file = safe_open(path, "numpy", backend="pread")
            self.config: dict[str, Any] = json.loads(self.file.metadata()["config"])
            require_known_format(self.config, path)
            self.checksums: dict[str, int] = json.loads(self.file.metadata()["crc32"])

    def __getitem__(self, name: str) -> np.ndarray:
        checksum = self.checksums[name]
        with translate_errors(self.error_message, OSError, SafetensorError):
            array = self.file.get_tensor(name)
        require(zlib.crc32(array.data) == checksum, f"{self.error_message} (checksum mismatch in {name})")
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self.checksums)

    def __len__(self) -> int:
        return len(self.checksums)
