"""The migration from format 1, whose keys were Python attribute names, to format 2."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from manyways.storage import format_1_keys
from manyways.storage.contents import REPLAY_PREFIX, FileContents, SplitStacked, pad_rows
from manyways.storage.digests import compute_checksum

_SLOTS_PREFIX = "rollout.slots."
_POLICY_STATE_KEYS = ("policy_state.values", "policy_state.pixels")
# Stacked pixels become float32 while they are split, so a replay buffer is converted in chunks.
_CHUNK_ROWS = 256


def migrate_family(contents: FileContents) -> FileContents:
    members = {name: _rename(member, format_1_keys.MEMBER) for name, member in contents.header["members"].items()}
    return FileContents(contents.header | {"members": members}, _rename_pytree_keys(contents.arrays))


def migrate_checkpoint(contents: FileContents) -> FileContents:
    arrays = _rename_pytree_keys(contents.arrays, contents.expected_keys)
    has_rollout_state = f"{_SLOTS_PREFIX}episode_step" in arrays
    if has_rollout_state:
        # In format 1 the trained policy, whose index is 0, controlled every slot.
        arrays[f"{_SLOTS_PREFIX}policy_index"] = np.zeros_like(arrays[f"{_SLOTS_PREFIX}episode_step"], np.int32)
    if contents.split_stacked and has_rollout_state:
        arrays |= _unstack_slots(arrays[f"{_SLOTS_PREFIX}view.obs"], contents.split_stacked)
    if contents.split_stacked and f"{REPLAY_PREFIX}valid" in arrays:
        _unstack_replay_buffer(arrays, contents.split_stacked)
    return FileContents(contents.header, arrays)


def migrate_record(contents: FileContents) -> FileContents:
    header = _rename(contents.header, format_1_keys.RECORD_HEADER)
    header["env_info"] = _rename(header["env_info"], format_1_keys.ENV_INFO)
    arrays = {}
    for key, array in _rename(contents.arrays, {"files.picture": "overlay"}).items():
        root, separator, rest = key.partition(".")
        arrays[format_1_keys.RECORD_ROOTS.get(root, root) + separator + rest] = array
    return FileContents(header, _rename_pytree_keys(arrays))


def migrate_search(contents: FileContents) -> FileContents:
    document = _rename(contents.header, format_1_keys.SEARCH)
    document["strategy_state"] = _rename(document["strategy_state"], format_1_keys.SEARCH_STRATEGY)
    return FileContents(document)


def compute_policy_digest(policy_arrays: Mapping[str, np.ndarray]) -> str:
    """The digest by which a format-1 record identifies its policy. It covers the format-1 keys too."""
    renames = format_1_keys.POLICY.renames | format_1_keys.NETWORK.renames
    old_names = {new: old for old, new in renames.items()}
    old_arrays = {}
    for key, array in policy_arrays.items():
        old_arrays[".".join(old_names.get(name, name) for name in key.split("."))] = array
    return compute_checksum("", old_arrays)


def _rename(table: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    return {renames.get(key, key): value for key, value in table.items()}


def _rename_pytree_keys(arrays: Mapping[str, np.ndarray], expected_keys: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Rename the fields of every node that has the fields of a format-1 class.

    Classes are recognized by their fields and not by their position, because a user's state may contain built-in
    classes, whose keys change, next to its own fields, whose keys do not. A node that has the same fields in
    `expected_keys` is a user's class, even if a built-in class had those fields.
    """
    stored_fields = _group_fields_by_node(arrays)
    expected_fields = _group_fields_by_node(expected_keys)
    renamed = {}
    for key, array in arrays.items():
        path = tuple(key.split("."))
        new_path: tuple[str, ...] = ()
        for depth, name in enumerate(path):
            fields = stored_fields[path[:depth]]
            renames = {} if fields == expected_fields[new_path] else format_1_keys.find_renames(fields)
            new_path += (renames.get(name, name),)
        renamed[".".join(new_path)] = array
    return renamed


def _group_fields_by_node(keys: Collection[str]) -> defaultdict[tuple[str, ...], set[str]]:
    fields_by_node: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for key in keys:
        path = tuple(key.split("."))
        for depth, name in enumerate(path):
            fields_by_node[path[:depth]].add(name)
    return fields_by_node


def _split(stacked_obs: np.ndarray, split_stacked: SplitStacked) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The current observations, and the policy state's arrays by key, which are none without `history`."""
    obs, state = split_stacked(stacked_obs)
    if state is None:
        return obs, {}
    return obs, {key: array for key, array in zip(_POLICY_STATE_KEYS, state, strict=True) if array is not None}


def _unstack_slots(stacked_obs: np.ndarray, split_stacked: SplitStacked) -> dict[str, np.ndarray]:
    obs, state = _split(stacked_obs, split_stacked)
    return {_SLOTS_PREFIX + key: array for key, array in {"view.obs": obs, **state}.items()}


def _unstack_replay_buffer(arrays: dict[str, np.ndarray], split_stacked: SplitStacked) -> None:
    """Move the earlier frames of the replay buffer's observations into its policy state, in place."""
    row_count = max(len(array) for key, array in arrays.items() if key.startswith(REPLAY_PREFIX))
    segments = [pad_rows(arrays[key], row_count) for key in _list_segment_keys(arrays, "obs")]
    state_chunks = defaultdict(list)
    for start in range(0, row_count, _CHUNK_ROWS):
        stacked_obs = np.concatenate([segment[start : start + _CHUNK_ROWS] for segment in segments], axis=-1)
        obs, state = _split(stacked_obs, split_stacked)
        if not state:
            return
        for key, chunk in state.items():
            state_chunks[key].append(chunk)
    arrays |= {REPLAY_PREFIX + key: np.concatenate(chunks) for key, chunks in state_chunks.items()}

    # The current observation leads the stack, so its segments are the leading columns of the stack's segments.
    for field_name in ("obs", "next_obs"):
        remaining_size = obs.shape[-1]
        for key in _list_segment_keys(arrays, field_name):
            segment = arrays.pop(key)
            if remaining_size > 0:
                arrays[key] = segment[..., :remaining_size]
            remaining_size -= segment.shape[-1]


def _list_segment_keys(arrays: Mapping[str, np.ndarray], field_name: str) -> list[str]:
    """The keys of the column ranges (images, and the numbers between them) of a replay buffer's field, in order."""
    prefix = f"{REPLAY_PREFIX}{field_name}."
    segment_count = sum(key.startswith(prefix) for key in arrays)
    return [f"{prefix}{index}" for index in range(segment_count)]
