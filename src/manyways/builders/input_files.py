"""Records the files that a run depends on, finds them again from any working directory, and notices changes."""

import hashlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from manyways.config.file_references import FileKind, is_existing_file, list_file_references, map_file_references
from manyways.config.schema import Config, InputFile
from manyways.core.errors import InputError
from manyways.policy.family import Family
from manyways.storage.digests import compute_values_digest

# A warm start copies the family of `start_from`, so it does not depend on that run.
_INPUT_KEYS = {"env", "method", "features", "others", "setters", "env_args"}


def record_input_files(config: Config) -> Config:
    """Return `config` with the current location and digest of each file that it names."""
    records = {}
    for name, kind in _list_input_files(config).items():
        path = _locate_file(name, kind, config.input_files.get(name))
        if is_existing_file(path, kind):
            location = Path(path).expanduser().absolute().as_posix()
            records[name] = InputFile(path=location, sha256=_compute_digest(path, kind))
    return config.model_copy(update={"input_files": records})


def locate_input_files(config: Config) -> Config:
    """Return `config` with the paths that lead to its recorded files from the working directory."""

    def locate_file(name: str, kind: FileKind) -> str:
        return _locate_file(name, kind, config.input_files.get(name))

    values = {"env_args": config.env_args, "others": config.others}
    return config.model_copy(update=map_file_references(values, locate_file))


def warn_of_changed_files(config: Config) -> None:
    """Warn of each file whose contents differ from those that `config` recorded."""
    for name, current in record_input_files(config).input_files.items():
        if name in config.input_files and current.sha256 != config.input_files[name].sha256:
            warnings.warn(f"{current.path} has changed since the run was trained with it.", stacklevel=2)


def forget_overridden_files(stored_values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_values` without the records of the data files and runs that `overrides` names.

    A path that the user passes means the file in the working directory. User code is always passed again, so it keeps
    its record, under its new path if it has moved.
    """
    records = dict(stored_values.get("input_files", {}))
    for name, kind in list_file_references(overrides).items():
        if kind != "code":
            records.pop(name, None)
        elif old_names := [old_name for old_name in records if Path(old_name).name == Path(name).name]:
            records.setdefault(name, records[old_names[0]])
    return {**stored_values, "input_files": records}


def are_recorded_files(stored_values: Mapping[str, Any], overrides: Mapping[str, Any]) -> bool:
    """Return whether the data files and runs that `overrides` names have the contents that `stored_values` recorded."""
    records = stored_values.get("input_files", {})
    return all(
        is_existing_file(name, kind) and _compute_digest(name, kind) == records[name]["sha256"]
        for name, kind in list_file_references(overrides).items()
        if kind != "code" and name in records
    )


def _list_input_files(config: Config) -> dict[str, FileKind]:
    return list_file_references(config.model_dump(include=_INPUT_KEYS))


def _locate_file(name: str, kind: FileKind, record: InputFile | None) -> str:
    """Prefer a file with the recorded contents, as after a project is copied, and then the recorded location."""
    if record is None or kind == "code":  # code is imported only from where the user names it
        return name
    if is_existing_file(name, kind) and _compute_digest(name, kind) == record.sha256:
        return name
    if is_existing_file(record.path, kind):
        return record.path
    if is_existing_file(name, kind):
        raise InputError(
            f"The run was trained with {record.path}, which no longer exists, and {name} in the working directory has "
            "other contents. Restore the original, or name this file again with --env-arg or --others."
        )
    return name  # the environment reports the missing file, if it reads it


def _compute_digest(path: str, kind: FileKind) -> str:
    if kind == "run":  # only the weights, because renaming a member rewrites the file
        return compute_values_digest(jax.device_get(jax.tree.leaves(Family.load(path).policy)))
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
