"""Setters that apply a context value to a Python environment before each reset."""

from collections.abc import Callable
from typing import Any

from gymnasium.envs.classic_control import CartPoleEnv

from manyways.adapters.wrapper_layers import defines_attribute, list_wrapper_layers
from manyways.core.errors import make_unknown_name_error

ContextSetter = Callable[[Any, float], None]


def make_attribute_setter(env: object, name: str) -> ContextSetter:
    """Return a setter for the attribute `name`, on the outermost wrapper layer of `env` that defines it."""
    layers = list_wrapper_layers(env)
    depths = [depth for depth, layer in enumerate(layers) if defines_attribute(layer, name)]
    if not depths:
        numeric_attributes = [
            key
            for layer in layers
            for key, value in getattr(layer, "__dict__", {}).items()
            if isinstance(value, int | float) and not key.startswith("_")
        ]
        raise make_unknown_name_error("context", name, numeric_attributes)

    def set_attribute(instance: object, value: float) -> None:
        layer = list_wrapper_layers(instance)[depths[0]]
        setattr(layer, name, value)
        if isinstance(layer, CartPoleEnv):
            _update_cartpole_attributes(layer, name)

    return set_attribute


def _update_cartpole_attributes(env: CartPoleEnv, changed_name: str) -> None:
    """Recompute what the constructor derives from `changed_name`. The other classic control tasks derive nothing."""
    if changed_name in ("masscart", "masspole"):
        env.total_mass = env.masspole + env.masscart
    if changed_name in ("masspole", "length"):
        env.polemass_length = env.masspole * env.length
