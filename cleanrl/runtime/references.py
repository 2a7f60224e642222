"""References to the user's code, such as `my_module:MyEnv`: parsing them, importing them, and when to trust them."""

import ast
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from cleanrl.runtime.errors import UsageError, require, require_extra, translate_errors
from cleanrl.runtime.redaction import find_secrets

ENVPOOL_PREFIX = "envpool:"
ENV_CLASSES = (gym.Env, gym.vector.VectorEnv)  # wrappers derive from these too
# Their statistics would be in neither the policy nor the checkpoint.
NORMALIZING_WRAPPERS = {"NormalizeObservation": "--normalize-obs", "NormalizeReward": "--normalize-reward"}


class WrapperReference(NamedTuple):
    module_name: str
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]


def parse_wrapper(text: str) -> WrapperReference:
    """`module:Wrapper(1, key=literal)`. The parentheses are optional, and so is the module `gymnasium.wrappers`."""
    message = f"--env-wrappers takes 'module:Wrapper(key=literal)', not {text.partition('(')[0]!r}"
    match = re.fullmatch(r"(?s)\s*(?:(\w[\w.]*)[:.])?(\w+)\s*(\(.*\))?\s*", text)
    if match is None:
        raise UsageError(f"{message}: check its parentheses and quotes")
    with translate_errors(f"{message} with an argument that is not a literal", SyntaxError, ValueError, TypeError):
        call: Any = ast.parse(f"wrapper{match[3] or '()'}", mode="eval").body
        is_one_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        require(is_one_call and all(keyword.arg for keyword in call.keywords), message)
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    module_name = match[1] or "gymnasium.wrappers"
    name = match[2]
    if module_name.startswith("gymnasium.") and name in NORMALIZING_WRAPPERS:
        raise UsageError(f"the statistics of {name} would not be saved: use {NORMALIZING_WRAPPERS[name]} instead")
    has_secrets = any(find_secrets([arguments, keywords]))
    require(not has_secrets, f"--env-wrappers is logged, so {name} must get its credential from the environment")
    return WrapperReference(module_name, name, arguments, keywords)


def import_user_module(name: str) -> ModuleType:
    """The module can also be a file in the working directory."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def import_wrapper(reference: WrapperReference) -> Callable[..., Any]:
    name = f"{reference.module_name}:{reference.name}"
    with translate_errors(f"cannot import {name}: check --env-wrappers", ImportError, AttributeError):
        return getattr(import_user_module(reference.module_name), reference.name)


def is_registered_by(module_name: str, name: str) -> bool:
    """Whether that module's package registers `name`. A user's class Reacher is not Gymnasium's Reacher-v5."""
    for spec in gym.registry.values():
        entry_point = spec.entry_point or spec.vector_entry_point
        origin = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
        is_same_package = re.split("[.:]", origin)[0] == module_name.partition(".")[0]
        if spec.name == name and spec.namespace is None and is_same_package:
            return True
    return False


def import_env_constructor(env_id: str) -> Callable[..., Any] | None:
    """Import the module that `env_id` needs. Returns the class or function that it names, if it is not registered."""
    module_name, _, name = env_id.rpartition(":")
    module = import_user_module(module_name) if module_name else None
    if name.startswith("dm_control/"):
        with require_extra("dm-control"):
            importlib.import_module("dm_control")
            importlib.import_module("shimmy")
    constructor = getattr(module, name, None) if module else None
    return constructor if callable(constructor) and not is_registered_by(module_name, name) else None


def name_env_constructor(constructor: Callable[..., Any]) -> str:
    """Its env id: `module:name` if another process can import it, and otherwise `<name>`."""
    module_name = getattr(constructor, "__module__", "")
    name = getattr(constructor, "__name__", type(constructor).__name__)
    is_importable = module_name != "__main__" and getattr(sys.modules.get(module_name), name, None) is constructor
    if is_importable and import_env_constructor(f"{module_name}:{name}") is constructor:
        return f"{module_name}:{name}"
    return f"<{name.strip('<>')}>"


def is_anonymous(env_id: str) -> bool:
    return env_id.startswith("<")


def require_importable_env(env_id: str) -> None:
    remedy = "pass --env-id module:function, or resume with train(args, env_factory=...)"
    require(not is_anonymous(env_id), f"the env was made by {env_id}, a callable that cannot be imported: {remedy}")


def is_installed(path: str | Path) -> bool:
    return any(Path(path).absolute().is_relative_to(prefix) for prefix in (sys.prefix, sys.base_prefix))


def is_inside(path: str | Path, directory: Path) -> bool:
    """Whether `path` is in the tree of `directory`, before or after following symbolic links.

    The running Python's own installation is trusted, even if a policy file has been copied to one of its parents.
    """
    parents = [Path(path).absolute(), *Path(path).absolute().parents]
    return not is_installed(path) and any(parent.resolve().is_relative_to(directory.resolve()) for parent in parents)


def could_import_from(module_name: str, directory: Path) -> bool:
    """Whether importing the module could execute a file from `directory`. This imports nothing."""
    search_path = [os.getcwd(), *sys.path]
    for entry in search_path:  # any module there could shadow one that the env imports
        if is_inside(entry or ".", directory):
            suffixes = (".py", ".pyc", ".so", ".pyd")
            if any(path.suffix in suffixes for path in Path(entry).rglob("*")):
                return True
    for name in module_name.split("."):
        spec = PathFinder.find_spec(name, search_path)
        if spec is None:
            return False
        search_path = list(spec.submodule_search_locations or [])
        if any(is_inside(path, directory) for path in [spec.origin, *search_path] if path):
            return True
    return False


def is_env_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, ENV_CLASSES)


def is_env_code(target: object) -> bool:
    """An env or wrapper class, or a function of the user's own whose module uses Gymnasium."""
    if not isinstance(target, FunctionType):
        return is_env_class(target)
    is_library = is_installed(target.__code__.co_filename) or target.__module__.startswith("cleanrl.")
    return not is_library and any(x is gym or x is gym.make or is_env_class(x) for x in target.__globals__.values())


def require_trusted_env_id(env_id: str, run_directory: Path) -> None:
    """A downloaded run must not import its own files, or call an arbitrary function with its stored kwargs."""
    if ":" not in env_id:
        return
    remedy = f"if you trust that directory, pass --env-id {env_id}"
    is_imported_from_run = could_import_from(env_id.partition(":")[0], run_directory)
    require(not is_imported_from_run, f"the stored env id {env_id} could import code from {run_directory}: {remedy}")
    if not env_id.startswith(ENVPOOL_PREFIX):
        try:
            constructor = import_env_constructor(env_id)
        except ImportError:  # constructing the env reports it
            return
        is_trusted = constructor is None or is_env_code(constructor)
        require(is_trusted, f"{run_directory} would call {env_id}, which may not construct an env: {remedy}")


def require_trusted_wrappers(wrappers: Sequence[str], run_directory: Path) -> None:
    for reference in map(parse_wrapper, wrappers):
        is_imported_from_run = could_import_from(reference.module_name, run_directory)
        is_trusted = not is_imported_from_run and is_env_code(import_wrapper(reference))
        remedy = f"if you trust that directory, pass --env-wrappers {' '.join(map(repr, wrappers))}"
        require(is_trusted, f"{run_directory} would call {reference.name}, which may not be a wrapper: {remedy}")
