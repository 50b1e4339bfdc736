"""The user's Python code: environments, methods, feature functions, context setters and opponent policies.

A config holds only references to such code. A reference is imported when the user passes it in the current call,
never because a stored run contains it.
"""

import datetime
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle
import gymnasium
import numpy as np

from manyways.adapters.context_setters import ContextSetter
from manyways.builders.import_paths import add_user_import_path, use_user_import_paths
from manyways.config.code_references import is_code_reference
from manyways.core.errors import InputError, make_unknown_name_error, wrap_env_errors
from manyways.core.method import Method
from manyways.core.opponents import OpponentSampler
from manyways.policy.family import Family

CODE_KEYS = ("env", "method", "features", "others")  # the config keys that may refer to user code

_TOML_VALUE = str | int | float | list | dict | datetime.date | datetime.time | None
_RANGE_WITH_SETTER_LENGTH = 3  # (low, high, setter)


@dataclass(frozen=True)
class UserCallables:
    """The Python objects behind a config's references. A field is None where the config names something built in."""

    env: Any = None
    method: Any = None
    features: Any = None
    others: Any = None
    teacher: Any = None
    setters: Mapping[str, ContextSetter] = field(default_factory=dict)
    executable: str | None = None  # the game that the caller has named in `env_args`


_module_names: dict[Path, str] = {}
_callables_by_family: WeakKeyDictionary[Family, UserCallables] = WeakKeyDictionary()


def register_user_callables(family: Family, callables: UserCallables) -> None:
    """Remember the code that `family` was trained with, so that later calls in this process need not pass it again."""
    _callables_by_family[family] = callables


def get_user_callables(family: Family) -> UserCallables:
    return _callables_by_family.get(family, UserCallables())


def get_import_path(value: object) -> str:
    """Return the "module:name" by which a config refers to `value`."""
    if isinstance(value, tuple) and value:  # gymnax's (env, params)
        value = value[0]
    named: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


@use_user_import_paths()
def import_object(reference: str) -> Any:
    """Import the object named by "module:name" or "file.py:name"."""
    location, _, name = reference.rpartition(":")
    if location == "__main__" or "<" in name:
        raise InputError(f"{reference} was an object in a Python program. Pass it again, or name it as file.py:name.")
    if location.endswith(".py"):
        module_name = _import_file(location)
    else:
        module_name = location
        add_user_import_path("")  # the current directory, as with `python -m`
    with wrap_env_errors(location, "import"):
        module = pkgutil.resolve_name(f"{module_name}:")
    try:
        return pkgutil.resolve_name(f"{module_name}:{name}")
    except (AttributeError, ValueError):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise make_unknown_name_error("name", name, public_names) from None


def _import_file(file_name: str) -> str:
    """Execute a Python file, once in each process, and return its name in `sys.modules`."""
    path = Path(file_name).resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file_name}.")
    if path not in _module_names:
        identifier = re.sub(r"\W|^(?=\d)", "_", path.stem)
        module_name = f"{identifier}_{len(_module_names)}"
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec and module_spec.loader
        module = importlib.util.module_from_spec(module_spec)
        sys.modules[module_name] = module
        add_user_import_path(str(path.parent))  # for its sibling modules
        with wrap_env_errors(file_name, "import"):
            try:
                module_spec.loader.exec_module(module)
            except ImportError as error:
                if "attempted relative import" not in str(error):
                    raise
                raise InputError(
                    f"it uses a relative import, so name it as a module, such as {path.parent.name}.{path.stem}:NAME, "
                    "from the directory that contains its package."
                ) from error
        cloudpickle.register_pickle_by_value(module)  # a worker process could not import it by `module_name`
        _module_names[path] = module_name
    return _module_names[path]


def extract_callables(overrides: Mapping[str, Any], inherited: UserCallables) -> tuple[dict[str, Any], UserCallables]:
    """Split `overrides` into plain config values and the Python objects that they contain or refer to.

    The result keeps each object of `inherited` whose key is not overridden.
    """
    values = dict(overrides)
    _reject_env_instance(values.get("env"))
    if isinstance(method := values.get("method"), Method):
        values["method_args"] = method.model_dump(mode="json")
        values["method"] = type(method)
    if "features" in values:
        values["features"] = _normalize_features(values["features"])
    objects: dict[str, Any] = {}
    for key in (*CODE_KEYS, "teacher"):  # only a new run calls its teacher, so no later command requires it
        if key in values:
            values[key], objects[key] = _resolve_value(key, values[key])
    if isinstance(env_args := values.get("env_args"), Mapping) and "executable" in env_args:
        objects["executable"] = str(env_args["executable"])
    values, setters = _extract_setters(values)
    return values, replace(inherited, **objects, setters={**inherited.setters, **setters})


def _reject_env_instance(env: object) -> None:
    if isinstance(env, gymnasium.vector.VectorEnv):  # EnvPool's is a `gymnasium.Env` too
        return
    if isinstance(env, gymnasium.Env) or (hasattr(env, "possible_agents") and not callable(env)):
        raise InputError(
            f"env is an instance of {type(env).__name__}, but training needs many instances. "
            "Pass a function that creates one: lambda: MyEnv()."
        )


def _normalize_features(features: object) -> object:
    """Convert a sequence to a list of Python values, and unwrap a single entry, which may be a function."""
    if not isinstance(features, list | tuple | range | np.ndarray):
        return features
    entries = [entry.item() if isinstance(entry, np.generic) else entry for entry in features]
    if len(entries) == 1:
        return entries[0]
    if any(is_code_reference(entry) or callable(entry) for entry in entries):
        raise InputError("features must be one function, or names and indices, but not both.")
    return entries


def _resolve_value(key: str, value: object) -> tuple[object, object]:
    """Return the config value for `value`, and the Python object that it stands for, or None."""
    if isinstance(value, OpponentSampler):
        return "", value  # the config's `teams` describes it
    if isinstance(value, Family):
        return str(value.source_path) if value.source_path else get_import_path(value), value
    if isinstance(value, os.PathLike):
        return str(value), None
    if callable(value) or (key == "env" and not isinstance(value, _TOML_VALUE)):
        return get_import_path(value), value
    if not is_code_reference(value):
        return value, None
    # Gymnasium itself imports the module of "module:Name-v0".
    is_gymnasium_id = key == "env" and "-v" in value.rpartition(":")[2]
    return value, None if is_gymnasium_id else import_object(value)


def _extract_setters(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, ContextSetter]]:
    """Move the setter of each (low, high, setter) range to `setters`, and import the setters."""
    result = dict(values)
    setters = dict(values["setters"]) if isinstance(values.get("setters"), Mapping) else {}
    for key in ("context", "randomize"):
        if not isinstance(values.get(key), Mapping):
            continue
        result[key] = dict(values[key])
        for name, bounds in values[key].items():
            if isinstance(bounds, list | tuple) and len(bounds) == _RANGE_WITH_SETTER_LENGTH:
                result[key][name] = bounds[:2]
                setters[name] = bounds[2]
    if setters:
        result["setters"] = {
            name: get_import_path(setter) if callable(setter) else str(setter) for name, setter in setters.items()
        }
    functions = {name: setter if callable(setter) else import_object(str(setter)) for name, setter in setters.items()}
    return result, functions
