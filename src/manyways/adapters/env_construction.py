"""Construction of one instance of a user's environment. Worker processes call this, so it must not import JAX."""

from collections.abc import Callable, Mapping
from typing import Any

from manyways.adapters.wrapper_layers import remove_time_limits
from manyways.core.literals import decode_literals


def make_instance(make_env: Callable[..., Any], env_args: Mapping[str, Any], max_steps: int | None) -> Any:
    """Call `make_env` with its own copy of `env_args`. The collector applies `max_steps` in place of a lower limit."""
    env = make_env(**decode_literals(env_args))
    return remove_time_limits(env, below=max_steps) if max_steps else env
