"""Opening a policy file of either kind."""

import os
from pathlib import Path

from cleanrl.runtime.errors import UsageError, require, translate_errors
from cleanrl.runtime.files import ArrayFile
from cleanrl.runtime.policy import POLICY_FILE, Policy

type PathName = str | os.PathLike[str]


def find_policy_file(path: PathName) -> Path:
    path = Path(path).expanduser()
    path = path / POLICY_FILE if path.is_dir() else path
    require(path.is_file(), f"there is no {path}: give a run directory that has a policy, or the policy file itself")
    return path


def load_policy(path: PathName, seed: int | None = None, *, script: PathName | None = None) -> Policy:
    """Open a run directory's policy, or a policy file. `seed` seeds the sampling of `predict(deterministic=False)`.

    `script` is the file that trained the policy. It is imported only if its actor is not a plain MLP.
    """
    path = find_policy_file(path)
    message = f"{path} is corrupt, or is not a policy file: restore it, or resume the run to write it again"
    file = ArrayFile(path, message)
    if "agent_class" in file.config:
        if script is None:
            raise UsageError(f"{path} has an edited actor: pass --script, or script=, with the file that trained it")
        from cleanrl.runtime.script_policy import ScriptPolicy  # most policies need none of its imports

        return ScriptPolicy(file, Path(script).expanduser())
    require("layers.0.weight" in file.checksums, f"{path} is not a policy file: give the run's {POLICY_FILE}")
    with translate_errors(message, LookupError, TypeError, ValueError):
        return Policy(file, file.config, seed)
