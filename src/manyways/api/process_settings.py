"""The process-wide state that a public function changes while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from manyways.adapters.godot.connection import close_games_on_exit
from manyways.builders.import_paths import use_user_import_paths
from manyways.numerics.jax_config import use_jax_settings


@contextmanager
def use_process_settings() -> Iterator[None]:
    """Apply the JAX settings and the import paths of user code. On exit, restore both and stop any game."""
    with use_jax_settings(), use_user_import_paths(), close_games_on_exit():
        yield
