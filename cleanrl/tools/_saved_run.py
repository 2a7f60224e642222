"""Opening a run's policy in a tool, and rebuilding its env."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl.runtime.args import parse_literal
from cleanrl.runtime.env_factory import EnvFactory
from cleanrl.runtime.envs import CheckedEnv
from cleanrl.runtime.errors import UsageError, require, translate_errors
from cleanrl.runtime.files import ArrayFile
from cleanrl.runtime.policy import POLICY_FILE
from cleanrl.runtime.policy_loading import find_policy_file, load_policy
from cleanrl.runtime.redaction import REDACTED, redact
from cleanrl.runtime.references import require_trusted_env_id, require_trusted_wrappers
from cleanrl.runtime.run_directory import CHECKPOINT_FILE, CONFIG_FILE, is_run_finished


class SavedRun:
    """A policy file, and what the run directory around it records."""

    def __init__(self, path: Path, script: Path | None = None) -> None:
        self.policy_path = find_policy_file(path)
        self.directory = self.policy_path.parent
        self.policy = load_policy(self.policy_path, script=script)
        self.flags = self.policy.config["args"]
        self.global_step = self.policy.config["global_step"]
        self.is_finished = self.global_step >= self.flags["total_timesteps"]
        self.config: dict[str, Any] | None = None
        with suppress(OSError, LookupError, TypeError, ValueError):  # a policy file can be copied on its own
            config = json.loads((self.directory / CONFIG_FILE).read_bytes())
            if config["run_id"] == self.policy.config["run_id"]:
                self.is_finished = is_run_finished(self.directory, config)
                self.config = config

    def report_status(self) -> None:
        """Print the policy's step to stderr, and whether the run is unfinished or has trained further."""
        status = f"Policy from step {self.global_step}."
        if not self.is_finished:
            budget = (self.config["args"] if self.config else self.flags)["total_timesteps"]
            status += f" The run is unfinished: its budget is {budget} steps."
        with suppress(UsageError):  # there is no checkpoint
            checkpoint_step = ArrayFile(self.directory / CHECKPOINT_FILE, "").config["global_step"]
            if self.config and self.policy_path.name == POLICY_FILE and checkpoint_step > self.global_step:
                status += f" It is older than the checkpoint, at step {checkpoint_step}."
        print(status, file=sys.stderr)

    def get_env_factory(
        self,
        env_id: str | None,
        env_kwargs_changes: str,
        wrappers: tuple[str, ...] | None,
        info_keys: tuple[str, ...] = (),
    ) -> EnvFactory:
        """The run's env, with the user's changes. A null removes one of the run's kwargs."""
        if env_id is None:
            env_id = self.flags["env_id"]
            require_trusted_env_id(env_id, self.directory)
        if wrappers is None:
            wrappers = tuple(self.flags.get("env_wrappers", ()))
            require_trusted_wrappers(wrappers, self.directory)
        with translate_errors("--env-kwargs must be a JSON object", ValueError, AttributeError):
            changes = dict(parse_literal(env_kwargs_changes).items())
        kwargs = self.flags["env_kwargs"]
        if self.config and redact(self.config["args"]["env_kwargs"]) == kwargs:
            kwargs = self.config["args"]["env_kwargs"]  # with the credentials
        kwargs = {name: value for name, value in (kwargs | changes).items() if changes.get(name, True) is not None}
        redacted_names = ", ".join(name for name, value in kwargs.items() if REDACTED in str(value))
        require(not redacted_names, f"a policy file stores no credentials: pass {redacted_names} in --env-kwargs")
        if self.policy.config["script"].get("simulator") == "playground":
            from cleanrl.runtime.playground import PlaygroundFactory  # imports JAX, which is its simulator

            return PlaygroundFactory(env_id, kwargs, wrappers)
        return EnvFactory(env_id, kwargs, wrappers, info_keys or tuple(self.flags.get("log_info", ())))

    def get_seed(self, seed: int | None) -> int:
        require(seed is None or 0 <= seed < 2**32, "--seed must be from 0 to 4294967295")
        return self.flags["seed"] if seed is None else seed

    @contextmanager
    def open_env(self, factory: EnvFactory, render: bool = False) -> Iterator[CheckedEnv]:
        """Yield the env, if its spaces are those that the policy was trained on."""
        policy = self.policy
        with closing(factory.make_env(render)) as env:
            actual = env.get_description()
            has_same_bounds = np.array_equal(actual.low, policy.low) and np.array_equal(actual.high, policy.high)
            bounds = f"from {actual.low} to {actual.high}, but the policy acts from {policy.low} to {policy.high}"
            require(has_same_bounds, f"{factory.env_id} takes actions {bounds}: choose a matching env")
            by_path = {str(component["path"]): component for component in actual.obs_components}
            for component in policy.obs_components:
                found = by_path.get(str(component["path"]))
                mismatch = f"expected an observation component {component}, got {found or actual.obs_components}"
                require(
                    found == component, f"{factory.env_id} does not suit the policy: {mismatch}: choose a matching env"
                )
            env.description = actual._replace(obs_components=policy.obs_components)
            yield env
