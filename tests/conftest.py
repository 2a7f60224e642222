import ctypes.util
import importlib.util
import os
import uuid
from pathlib import Path

import pytest
from helpers import ALL, ROOT, load_script

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYTHONPATH": str(ROOT / "tests")}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run in parallel

SKIP_REASONS = {
    "dm_control": "needs Python 3.14, and pip install --no-deps dm-control",
    "onnxruntime": "needs ONNX Runtime, which has no build for Python 3.15",
    "ray": "needs Ray, which has no build for Python 3.15",
    "envpool": "needs the envpool extra, which has no build for Python 3.15",
    "OSMesa": "needs the OSMesa library, which Debian packages as libosmesa6",
}


def pytest_addoption(parser):
    parser.addoption("--require-all", action="store_true", help="fail, instead of skipping, without a dependency")


def pytest_configure(config):
    if config.getoption("markexpr") == "not slow":  # these runs are far shorter than their compilation
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"


def pytest_runtest_setup(item):
    for name in (name for marker in item.iter_markers("needs") for name in marker.args):
        if not (ctypes.util.find_library(name) if name == "OSMesa" else importlib.util.find_spec(name)):
            (pytest.fail if item.config.getoption("--require-all") else pytest.skip)(SKIP_REASONS[name])


@pytest.fixture(autouse=True, scope="session")
def cache_jax_compilation(tmp_path_factory):
    import jax

    cache = str(tmp_path_factory.mktemp("jax"))
    os.environ |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # as the scripts do; it is read only once


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tests")  # also restores sys.path, to which an env id can add


# JAX's TD7 takes the longest to compile.
@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "td7_jax")) for name in ALL])
def script(request):
    """Each Gymnasium script in turn. Narrow it with `helpers.for_scripts`."""
    return load_script(request.param)


@pytest.fixture
def edit_script(tmp_path, monkeypatch):
    """Import a copy of a script in which each (old, new) pair has been replaced."""
    monkeypatch.syspath_prepend(tmp_path)

    def edit(name, *replacements):
        text = Path(load_script(name).__file__).read_text()
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        module_name = f"edited_{uuid.uuid4().hex}"
        Path(f"{module_name}.py").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(module_name)

    return edit
