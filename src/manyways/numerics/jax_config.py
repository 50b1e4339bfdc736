"""JAX settings that apply during calls that compute. The caller's own settings are restored afterwards."""

import functools
import os
import platform
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable  # JAX chooses the codec, and has no public reader
from jax.experimental.compilation_cache import compilation_cache

MAX_CACHE_BYTES = 2**30
_MIN_CACHED_COMPILE_SECONDS = 0.05
_VERIFICATION_MARKER = "last-verified"
_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"

# The settings are process-wide, so the first caller to enter applies them and the last to exit restores them.
_lock = threading.Lock()
_active_count = 0
_restore_stack = ExitStack()


@contextmanager
def use_jax_settings() -> Iterator[None]:
    """Enable the compilation cache, and disable x64 mode, asynchronous CPU dispatch and GPU preallocation.

    Re-entrant, and usable as a decorator. JAX reads the last two settings once, when its backend starts, so they
    take effect only if that happens inside this context.
    """
    global _active_count
    with _lock:
        if _active_count == 0:
            _apply_settings()
        _active_count += 1
    try:
        disable_x64()
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                _restore_stack.close()


def disable_x64() -> None:
    """Turn off x64 mode until the outermost `use_jax_settings` ends.

    Weights, rollouts and stored files are 32-bit. User code may turn the mode on again when it is imported.
    """
    if _active_count and jax.config.values["jax_enable_x64"]:
        _override_option("jax_enable_x64", False)
        warnings.warn(
            "jax_enable_x64 is off during this call: manyways computes in 32 bits, and so does an environment that "
            "uses JAX in this process.",
            stacklevel=1,
        )


def _apply_settings() -> None:
    if _PREALLOCATE_VARIABLE not in os.environ:
        os.environ[_PREALLOCATE_VARIABLE] = "false"
        _restore_stack.callback(os.environ.pop, _PREALLOCATE_VARIABLE, None)
    # Compiled calls then run on the calling thread, which lets the actor and critic updates overlap.
    _override_option("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "manyways"
    _prune_cache_once(cache_directory)
    _override_option("jax_compilation_cache_dir", str(cache_directory))
    _override_option("jax_persistent_cache_min_compile_time_secs", _MIN_CACHED_COMPILE_SECONDS)
    # JAX reads the cache directory only at the first compilation after a reset.
    compilation_cache.reset_cache()
    _restore_stack.callback(compilation_cache.reset_cache)


def _override_option(name: str, value: object) -> None:
    _restore_stack.callback(jax.config.update, name, jax.config.values[name])
    jax.config.update(name, value)


def prune_cache(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used compilation cache entries until the rest total at most `max_bytes`.

    `jax_compilation_cache_max_size` is not used: it rescans the directory under a lock at every compilation, and
    fails on entries that were written without it.
    """
    entries = []
    for path in directory.glob("*-cache"):
        with suppress(OSError):  # another process may be pruning too
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            with suppress(OSError):  # a read-only cache must not stop the run
                path.unlink()


def delete_corrupt_entries(directory: Path) -> None:
    """Delete the unreadable entries among those written since the last call. JAX never overwrites an entry."""
    marker = directory / _VERIFICATION_MARKER
    with suppress(OSError):  # the cache may be absent or read-only
        verified_time = marker.stat().st_mtime if marker.exists() else 0
        marker.touch()
        for path in directory.glob("*-cache"):
            try:
                if path.stat().st_mtime >= verified_time:
                    decompress_executable(path.read_bytes())
            except Exception:  # each codec has its own exception type
                path.unlink(missing_ok=True)


@functools.cache
def _prune_cache_once(directory: Path) -> None:
    delete_corrupt_entries(directory)
    prune_cache(directory, MAX_CACHE_BYTES)


def describe_machine() -> str:
    return f"{platform.machine()} {jax.devices()[0].device_kind}, JAX {jax.__version__}"
