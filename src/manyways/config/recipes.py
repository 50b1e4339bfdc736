"""Recipes: the named configs in recipes.toml."""

import tomllib
from importlib.resources import files
from typing import Any

from manyways.core.config_base import deep_merge


def load_recipes() -> dict[str, dict[str, Any]]:
    """Return each recipe's settings, merged over those of its "base" recipe, with its description under "about"."""
    recipes = tomllib.loads(files(__package__).joinpath("recipes.toml").read_text(encoding="utf-8"))
    for name, recipe in recipes.items():
        if base_name := recipe.pop("base", None):
            recipes[name] = deep_merge(recipes[base_name], recipe)
    return recipes


def find_recipe(name: object) -> dict[str, Any] | None:
    """Return the settings of the recipe `name`, or None if there is no such recipe."""
    recipe = load_recipes().get(name) if isinstance(name, str) else None
    if recipe is None:
        return None
    return {key: value for key, value in recipe.items() if key != "about"}
