"""The one env constructor: for training, worker processes, evaluation and the tools."""

import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from cleanrl.runtime.envs import CheckedEnv
from cleanrl.runtime.errors import UsageError, require, translate_errors
from cleanrl.runtime.generators import preserve_global_generators, seed_global_generators
from cleanrl.runtime.redaction import redact_text
from cleanrl.runtime.references import (
    ENVPOOL_PREFIX,
    import_env_constructor,
    import_wrapper,
    parse_wrapper,
    require_importable_env,
)
from cleanrl.runtime.vector_adapters import EnvPoolEnv, SingleEnv

# Not a `type` statement, which a bundle could not pickle for its workers.
EnvConstructor = Callable[..., Any]  # an env class, or a function that returns an env; it gets --env-kwargs


def select_tracking_camera(env: gym.Env, env_kwargs: dict[str, Any]) -> None:
    """MuJoCo's default camera does not follow the robot. Use the model's `track` camera unless the kwargs set one."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if getattr(renderer, "camera_id", None) == -1 and "camera" not in str(env_kwargs) and renderer is not None:
        with suppress(KeyError):
            renderer.camera_id = renderer.model.camera("track").id


def find_registered_spec(env_id: str) -> EnvSpec:
    """An id without a version means the latest."""
    specs = [spec for spec in gym.registry.values() if env_id in (spec.id, spec.id.removesuffix(f"-v{spec.version}"))]
    return max(specs, key=lambda spec: spec.version or 0) if specs else gym.spec(env_id)  # that raises, with a hint


def accepts_render_mode(constructor: EnvConstructor) -> bool:
    parameters = inspect.signature(constructor).parameters
    return "render_mode" in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())


@dataclass(frozen=True)
class EnvFactory:
    env_id: str
    env_kwargs: dict[str, Any]
    env_wrappers: tuple[str, ...] = ()
    info_keys: tuple[str, ...] = ()
    constructor: EnvConstructor | None = None  # takes the place of `env_id`

    def find_spec(self) -> EnvSpec:
        constructor: Any = self.constructor
        if constructor is None:
            require_importable_env(self.env_id)
            if self.env_id.startswith(ENVPOOL_PREFIX):
                task = self.env_id.removeprefix(ENVPOOL_PREFIX)
                return EnvSpec("EnvPool", vector_entry_point=lambda **kwargs: EnvPoolEnv(task, **kwargs))
            constructor = import_env_constructor(self.env_id)
        if constructor is None:
            return find_registered_spec(self.env_id.rpartition(":")[2])
        is_vector_class = isinstance(constructor, type) and issubclass(constructor, VectorEnv)
        if is_vector_class:
            return EnvSpec("Unregistered", vector_entry_point=constructor)
        return EnvSpec("Unregistered", entry_point=constructor)

    def is_batched(self) -> bool:
        with self.translate_construction_errors():
            return self.find_spec().entry_point is None

    def apply_wrappers(self, env: Any) -> Any:
        for reference in map(parse_wrapper, self.env_wrappers):
            wrapper = import_wrapper(reference)
            if isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
                remedy = "use a wrapper from gymnasium.wrappers.vector"
                require(not isinstance(env, VectorEnv), f"{reference.name} cannot wrap a batched env: {remedy}")
            with translate_errors(f"wrong arguments for {reference.name}: check --env-wrappers", TypeError):
                inspect.signature(wrapper).bind(env, *reference.arguments, **reference.keywords)
            env = wrapper(env, *reference.arguments, **reference.keywords)
            require(isinstance(env, gym.Env | VectorEnv), f"{reference.name} returned no env: check --env-wrappers")
        return env

    def make_vector_env(self, num_envs: int, **overrides: Any) -> VectorEnv:
        """A natively batched env with its wrappers."""
        env = gym.make_vec(self.find_spec(), num_envs, "vector_entry_point", **self.env_kwargs | overrides)
        require(env.num_envs == num_envs, f"{self.env_id} has {env.num_envs} envs: it must accept num_envs={num_envs}")
        return self.apply_wrappers(env)

    def make_gymnasium_env(self, **overrides: Any) -> gym.Env:
        """One env with its wrappers."""
        spec = self.find_spec()
        if spec.entry_point is None:
            return SingleEnv(self.make_vector_env(1, **overrides), self.info_keys)
        if callable(spec.entry_point) and not accepts_render_mode(spec.entry_point):
            overrides.pop("render_mode", None)  # it may set that itself
        # CheckedEnv replaces Gymnasium's checker.
        return self.apply_wrappers(gym.make(spec, **{"disable_env_checker": True} | self.env_kwargs | overrides))

    @contextmanager
    def translate_construction_errors(self) -> Iterator[None]:
        try:
            with preserve_global_generators():
                seed_global_generators(0)  # so that a constructor that draws from them builds the same env every time
                yield
        except UsageError as error:
            raise UsageError(redact_text(str(error), self.env_kwargs)) from None
        except Exception as error:
            origin = traceback.extract_tb((error.__context__ or error).__traceback__)[-1].filename
            if not re.search(r"[\\/]gymnasium[\\/]|importlib", origin):
                # A bug in the env, whose author needs the traceback. Gymnasium appends the kwargs to the message.
                error.args = tuple(redact_text(x, self.env_kwargs) if isinstance(x, str) else x for x in error.args)
                raise
            flags = "--env-id, --env-kwargs and --env-wrappers" if self.env_wrappers else "--env-id and --env-kwargs"
            remedy = f"check {flags}; for your own env, run this in the directory that has its file"
            failed_spec = gym.registry.get(self.env_id.rpartition(":")[2])
            if failed_spec is not None and isinstance(error, ImportError):  # as for Pusher-v4, which needs MuJoCo 2
                latest_id = find_registered_spec(failed_spec.id.removesuffix(f"-v{failed_spec.version}")).id
                remedy = remedy if latest_id == failed_spec.id else f"use {latest_id}"
            message = f"cannot make {self.env_id}: {remedy} ({error})"
            raise UsageError(redact_text(message, self.env_kwargs)) from None

    def make_env(self, render: bool = False, shares_process: bool = False) -> CheckedEnv:
        with self.translate_construction_errors():
            env = self.make_gymnasium_env(**{"render_mode": "rgb_array"} if render else {})
        # Importing dm_control makes deprecation warnings repeat, and it triggers one itself at every step.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="dm_control")
        select_tracking_camera(env, self.env_kwargs)
        try:
            return CheckedEnv(env, self.env_id, shares_process, self.info_keys)
        except BaseException:
            env.close()
            raise
