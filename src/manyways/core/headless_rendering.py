"""Rendering without a display."""

import ctypes.util
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@functools.cache
def _find_installed_backend() -> str:
    return "egl" if ctypes.util.find_library("EGL") else "osmesa"


def get_headless_backend() -> str | None:
    """Return the OpenGL backend for MuJoCo, or None if its default works or the user has set MUJOCO_GL."""
    if sys.platform != "linux" or os.environ.get("MUJOCO_GL"):
        return None
    return _find_installed_backend()


@contextmanager
def use_headless_rendering() -> Iterator[None]:
    """Set the environment variables that Gymnasium's renderers read.

    They are removed on exit, because `import mujoco` fails if MUJOCO_GL names a backend that does not load.
    """
    variables = {"MUJOCO_GL": get_headless_backend(), "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    added = {name: value for name, value in variables.items() if value and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
