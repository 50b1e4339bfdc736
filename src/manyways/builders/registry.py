"""The built-in environments, by name. Each package is imported on first use."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from manyways.core.config_base import deep_merge


def _import_cartpole() -> ModuleType:
    from manyways.envs import cartpole

    return cartpole


def _import_multigoal() -> ModuleType:
    from manyways.envs import multigoal

    return multigoal


def _import_point() -> ModuleType:
    from manyways.envs import point

    return point


def _import_farmworld() -> ModuleType:
    from manyways.envs import farmworld

    return farmworld


def _import_soccer() -> ModuleType:
    from manyways.envs import soccer

    return soccer


def _import_locomotion() -> ModuleType:
    from manyways.envs import locomotion

    return locomotion


def _import_racing() -> ModuleType:
    from manyways.envs import racing

    return racing


# Keyed by the part of a name before "/". A package has `ENV`, its settings class, and `PRESETS`, which maps each
# name to (description, arguments).
_PACKAGE_IMPORTERS: dict[str, Callable[[], ModuleType]] = {
    "cartpole": _import_cartpole,
    "multigoal": _import_multigoal,
    "point": _import_point,
    "farmworld": _import_farmworld,
    "soccer": _import_soccer,
    "walker2d": _import_locomotion,
    "ant": _import_locomotion,
    "racing": _import_racing,
}


def is_built_in(name: str) -> bool:
    import_package = _PACKAGE_IMPORTERS.get(name.partition("/")[0])
    return import_package is not None and name in import_package().PRESETS


def list_built_in_envs() -> dict[str, str]:
    """Return the description of each built-in environment, by name."""
    return {
        name: description
        for import_package in _PACKAGE_IMPORTERS.values()
        for name, (description, _) in import_package().PRESETS.items()
    }


def make_built_in_env(name: str, env_args: Mapping[str, Any]) -> Any:
    """Return an `Env` or, for a simulator, settings whose `open` returns a `HostVectorEnv`."""
    package = _PACKAGE_IMPORTERS[name.partition("/")[0]]()
    _, preset_args = package.PRESETS[name]
    return package.ENV.parse(deep_merge(preset_args, env_args), "environment argument")
