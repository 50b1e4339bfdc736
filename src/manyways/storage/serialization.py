"""Safetensors files of pytrees, with a typed header and a checksum. Loading one runs no code."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import PyTree

from manyways.core.errors import InputError, wrap_file_errors
from manyways.numerics.array_types import AnyArray
from manyways.numerics.stored_keys import get_stored_key
from manyways.storage.atomic import atomic_write_paths
from manyways.storage.contents import REPLAY_PREFIX, FileContents, SplitStacked, pad_rows
from manyways.storage.digests import compute_checksum, compute_values_digest
from manyways.storage.headers import FileKind, Header
from manyways.storage.migrations import check_format, get_current_format, migrate

_Header = TypeVar("_Header", bound=Header)
_Tree = TypeVar("_Tree")


def flatten_with_keys(tree: PyTree) -> dict[str, AnyArray]:
    """The leaves of `tree` in flattening order, by their dotted stored keys."""
    return {".".join(keys): leaf for keys, leaf in _iterate_leaves(tree, ())}


def compute_weights_digest(tree: PyTree) -> str:
    return compute_values_digest(np.asarray(leaf) for leaf in jax.tree.leaves(tree))


def save_arrays(path: Path, tree: PyTree, header: Header) -> str:
    """Write `tree` and `header` atomically, in the current format, and return the file's checksum."""
    arrays = {}
    for key, leaf in flatten_with_keys(tree).items():
        array = np.asarray(leaf, order="C")
        arrays[key] = _trim_zero_rows(array) if key.startswith(REPLAY_PREFIX) else array
    header_text = json.dumps(header.model_dump())
    metadata = {
        "manyways": header.kind,
        "format": str(get_current_format(header.kind)),
        "header": header_text,
        "sha256": compute_checksum(header_text, arrays),
    }
    with atomic_write_paths([path]) as (temporary_path,):
        try:
            safetensors.numpy.save_file(arrays, temporary_path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written. {error}") from error
    return metadata["sha256"]


def read_checksum(path: Path, kind: FileKind) -> str | None:
    """Return the checksum in the metadata of `path`, or None if it is missing or is not a manyways `kind` file."""
    if not path.is_file():
        return None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError:
        return None
    return metadata.get("sha256") if metadata.get("manyways") == kind else None


def load_arrays(
    path: Path,
    header_type: type[_Header],
    split_stacked: SplitStacked | None = None,
    expected_keys: Collection[str] = (),
) -> tuple[dict[str, np.ndarray], _Header]:
    """Verify a file, and return its arrays and header in the current format.

    `split_stacked` is the policy's `FrameStack.split_stacked`. Without it, the observations in a format-1
    checkpoint with `history` stay stacked, so its replay buffer and rollout state cannot be restored.
    `expected_keys` are those of the pytree to be restored; a migration tells a user's classes from built-ins by them.
    """
    kind = header_type.kind
    with wrap_file_errors(path, f"a manyways {kind} file"):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("manyways") != kind:
                    raise InputError(f"{path} is not a manyways {kind} file.")
                version = int(metadata["format"])
                check_format(kind, version, path)
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - not a mapping
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is corrupt, or is not a manyways {kind} file ({error}).") from error
        if metadata["sha256"] != compute_checksum(metadata["header"], arrays):
            raise InputError(f"{path} is corrupt: its checksum does not match. Restore it from a backup.")
        stored_contents = FileContents(json.loads(metadata["header"]), arrays, split_stacked, expected_keys)
        contents = migrate(kind, version, stored_contents, path)
        return contents.arrays, header_type.model_validate(contents.header)


def restore_pytree(template: _Tree, arrays: Mapping[str, np.ndarray], path: Path) -> _Tree:
    """Return `template` with each leaf replaced by the array that has its stored key, shape and dtype."""
    leaves = []
    for key, leaf in flatten_with_keys(template).items():
        array = arrays.get(key)
        if array is not None and array.ndim and key.startswith(REPLAY_PREFIX):
            array = pad_rows(array, leaf.shape[0])
        if array is None or (array.shape, array.dtype) != (leaf.shape, leaf.dtype):
            actual = "missing" if array is None else f"{array.dtype} of shape {array.shape}"
            raise InputError(
                f"{path} does not match its settings: {key} should be {leaf.dtype} of shape {leaf.shape}, "
                f"but is {actual}."
            )
        leaves.append(array)
    restored: _Tree = jax.tree.unflatten(jax.tree.structure(template), leaves)
    return restored


def _iterate_leaves(node: PyTree, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], AnyArray]]:
    # One level at a time, because JAX's key paths do not say which class a field belongs to.
    for key_path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
        if not key_path:
            yield keys, child
            continue
        name = jax.tree_util.keystr(key_path, simple=True)
        yield from _iterate_leaves(child, (*keys, get_stored_key(type(node), name)))


def _trim_zero_rows(array: np.ndarray) -> np.ndarray:
    """Drop trailing rows of zeros, so that the unused capacity of a replay buffer takes no disk space."""
    is_nonzero_row = array.any(axis=tuple(range(1, array.ndim)))
    return array[: np.flatnonzero(is_nonzero_row).max(initial=0) + 1]
