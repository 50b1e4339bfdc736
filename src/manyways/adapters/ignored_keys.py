"""Removal of keys from a Dict observation space. Flattening reads only the space's keys, so no wrapper is needed."""

from collections.abc import Collection

from gymnasium import spaces

from manyways.core.observation_keys import check_removable_keys, iterate_keys, remove_keys


def remove_ignored_keys(space: spaces.Space, ignore_keys: Collection[str]) -> spaces.Space:
    """Return `space` without `ignore_keys`, written "key" or "outer.inner", and without its text keys."""
    check_removable_keys(space, ignore_keys, "ignore_keys")
    # An observation that is only text stays as it is, for the error that names its unsupported space.
    reduced_space = remove_keys(space, [*ignore_keys, *list_text_keys(space, ignore_keys)])
    return space if reduced_space is None else reduced_space


def list_text_keys(space: spaces.Space, ignore_keys: Collection[str]) -> list[str]:
    """Return the keys that hold strings, such as MiniGrid's mission, other than those within `ignore_keys`."""
    return [
        path
        for path, child in iterate_keys(space)
        if child.dtype is not None
        and child.dtype.kind == "U"
        and not any(f"{path}.".startswith(f"{key}.") for key in ignore_keys)
    ]
