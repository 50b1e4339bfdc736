import gc
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import jax
import pytest
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import sync_playwright

# Tests share compiled code with each other and with the processes that they start, but not with real runs.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent.parent / ".pytest_cache" / "compiled")
# Tests spend their time compiling, not running.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version__.startswith("0.10."):  # a third faster; XLA aborts on a flag that its version does not know
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import manyways
from manyways.numerics.jax_config import use_jax_settings
from manyways.storage.run_directory import RunDirectory

# Entered before collection, because importing a test module can start JAX's backend.
_jax_settings = ExitStack()
_jax_settings.enter_context(use_jax_settings())
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing allocates millions of objects, and the garbage collector would rescan those of every earlier test.
gc.set_threshold(100_000)

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

CARTPOLE_ARGUMENTS = {
    "steps": 200_000,
    "seed": 0,
    "settings": {"network.width": 16, "ppo.learning_rate": 0.003},
    "progress": False,
}


def pytest_unconfigure():
    _jax_settings.close()


@pytest.fixture(scope="session")
def cartpole_run(tmp_path_factory, worker_id):
    """A small, finished ADAP run on CartPole. Tests that modify it use `cartpole_run_copy`."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory if worker_id == "master" else base_directory.parent  # shared by xdist's workers
    path = session_directory / "runs" / "cartpole"
    with FileLock(session_directory / "cartpole_run.lock"):
        if not RunDirectory(path).is_finished:
            manyways.train("cartpole", out=path, **CARTPOLE_ARGUMENTS)
    return path


@pytest.fixture
def cartpole_run_copy(cartpole_run, tmp_path):
    return Path(shutil.copytree(cartpole_run, tmp_path / "cartpole"))


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        (pytest.fail if os.environ.get("MANYWAYS_CI") else pytest.skip)("requires Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu", "--disable-quic"])
