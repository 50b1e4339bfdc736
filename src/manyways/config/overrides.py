"""Merging config tables. New, warm-started, resumed and evaluated runs all use `apply_overrides`."""

from collections.abc import Mapping
from typing import Any

from manyways.config.recipes import find_recipe
from manyways.core.config_base import deep_merge

_BUDGET_KEYS = ("steps", "minutes")
_ENV_SPECIFIC_KEYS = ("env_args", "max_steps", "agents", "others", "others_skill", "rewards", "teams")


def apply_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `overrides` merged into it, table by table.

    Two pairs of settings are alternatives, so an override of one also clears the other in `base`: `steps` and
    `minutes`, and a name's entries in `context` and `randomize`.
    """
    result = dict(base)
    if any(key in overrides for key in _BUDGET_KEYS):
        result |= dict.fromkeys(_BUDGET_KEYS, None)
    for key, alternative_key in (("context", "randomize"), ("randomize", "context")):
        overridden = overrides.get(key)
        ranges = result.get(alternative_key)
        if isinstance(overridden, Mapping) and isinstance(ranges, Mapping):
            result[alternative_key] = {name: bounds for name, bounds in ranges.items() if name not in overridden}
    return deep_merge(result, overrides)


def expand_recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """If `values["env"]` names a recipe, return that recipe with the other `values` as overrides."""
    recipe = find_recipe(values.get("env"))
    if recipe is None:
        return dict(values)
    return apply_overrides(recipe, {key: value for key, value in values.items() if key != "env"})


def remove_env_specific_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` without the settings that apply only to the environment that they were given for."""
    return {key: value for key, value in values.items() if key not in _ENV_SPECIFIC_KEYS}
