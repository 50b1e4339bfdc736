"""Inspection of the wrappers around a Python environment."""

from typing import Any

from gymnasium import Wrapper
from gymnasium.wrappers import TimeLimit

# Where Gymnasium's and PettingZoo's wrappers store the environment that they wrap.
_WRAPPED_ENV_ATTRIBUTES = ("env", "aec_env")
TIME_LIMIT_ATTRIBUTE = "_max_episode_steps"  # TimeLimit exposes its limit in no other way when it has no spec
NORMALIZER_ATTRIBUTE = "update_running_mean"  # true while a normalizing wrapper changes its statistics


def list_wrapper_layers(env: object) -> list[Any]:
    """Return `env` and the environments that it wraps, outermost first."""
    layers: list[Any] = []
    while env is not None and not any(env is layer for layer in layers):
        layers.append(env)
        attributes = getattr(env, "__dict__", {})
        env = next((attributes[key] for key in _WRAPPED_ENV_ATTRIBUTES if key in attributes), None)
    return layers


def defines_attribute(layer: object, name: str) -> bool:
    """Unlike `hasattr`, this ignores the attributes that a wrapper forwards."""
    return name in getattr(layer, "__dict__", {}) or hasattr(type(layer), name)


def get_time_limit(env: Any) -> int | None:
    """Return the smallest limit of the TimeLimit wrappers of `env`, or else the limit in its spec."""
    limits = [getattr(layer, TIME_LIMIT_ATTRIBUTE) for layer in list_wrapper_layers(env) if type(layer) is TimeLimit]
    return min(limits, default=getattr(env.spec, "max_episode_steps", None))


def remove_time_limits(env: Any, below: int) -> Any:
    """Return `env` without the TimeLimit wrappers whose limit is less than `below`."""
    if type(env) is TimeLimit and getattr(env, TIME_LIMIT_ATTRIBUTE) < below:
        return remove_time_limits(env.env, below)
    if isinstance(env, Wrapper):
        env.env = remove_time_limits(env.env, below)
    return env


def list_normalizing_wrappers(env: object) -> list[str]:
    """Return the class names of the wrappers whose running statistics change what `env` returns."""
    return [
        type(layer).__name__
        for layer in list_wrapper_layers(env)
        if defines_attribute(layer, NORMALIZER_ATTRIBUTE) and getattr(layer, NORMALIZER_ATTRIBUTE)
    ]
