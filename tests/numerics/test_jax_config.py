import os
import subprocess
import sys

from jax._src.compilation_cache import compress_executable

from manyways.numerics.jax_config import delete_corrupt_entries, prune_cache

# The test session has already applied the settings, so this runs in a new process.
SETTINGS_SCRIPT = """
import os
from contextlib import suppress
from pathlib import Path

import jax

from manyways.numerics import jax_config

def count_cache_entries():
    return len(list(Path(os.environ["XDG_CACHE_HOME"]).glob("manyways/*-cache")))

jax_config._MIN_CACHED_COMPILE_SECONDS = 0
jax.jit(lambda x: x + 1)(1.0)
jax.config.update("jax_enable_x64", True)
before = dict(jax.config.values), dict(os.environ)
with suppress(KeyError), jax_config.use_jax_settings():
    with jax_config.use_jax_settings():
        pass
    jax.jit(lambda x: x + 2)(1.0)
    raise KeyError
assert count_cache_entries() == 1
assert (dict(jax.config.values), dict(os.environ)) == before
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 3)(1.0)
assert count_cache_entries() == 1
"""


def test_jax_settings_apply_only_inside_the_outermost_context(tmp_path):
    excluded = ("JAX_COMPILATION_CACHE_DIR", "XLA_PYTHON_CLIENT_PREALLOCATE")
    variables = {name: value for name, value in os.environ.items() if name not in excluded}
    variables |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", SETTINGS_SCRIPT], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_pruning_deletes_only_the_least_recently_used_cache_entries(tmp_path):
    for name, access_time in {"notes.txt": 1, "a-cache": 30, "b-cache": 10, "c-cache": 20}.items():
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (access_time, 1))
    prune_cache(tmp_path, max_bytes=250)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "c-cache", "notes.txt"]


def test_only_a_truncated_cache_entry_is_deleted(tmp_path):
    delete_corrupt_entries(tmp_path)
    entry = compress_executable(bytes(range(256)))
    (tmp_path / "whole-cache").write_bytes(entry)
    (tmp_path / "truncated-cache").write_bytes(entry[:100])
    delete_corrupt_entries(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]
