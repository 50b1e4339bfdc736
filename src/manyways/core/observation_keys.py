"""The keys of a Dict observation space, written "key" or "outer.inner"."""

from collections.abc import Collection, Iterator

from gymnasium import spaces

from manyways.core.errors import InputError, make_unknown_name_error


def check_removable_keys(space: spaces.Space, keys: Collection[str], setting: str) -> None:
    """Raise InputError unless `keys`, the value of `setting`, are some but not all of the keys of `space`."""
    known_keys = [path for path, _ in iterate_keys(space)]
    for key in keys:
        if key not in known_keys:
            raise make_unknown_name_error(f"observation key in {setting}", key, known_keys)
    if remove_keys(space, keys) is None:
        raise InputError(f"{setting}={list(keys)} removes every key of the observation.")


def iterate_keys(space: spaces.Space, prefix: str = "") -> Iterator[tuple[str, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for key, child in space.items():
            yield f"{prefix}{key}", child
            yield from iterate_keys(child, f"{prefix}{key}.")


def remove_keys(space: spaces.Space, keys: Collection[str], prefix: str = "") -> spaces.Space | None:
    """Return None if no key remains."""
    if not keys or not isinstance(space, spaces.Dict):
        return space
    children = [
        (key, reduced_child)
        for key, child in space.items()
        if f"{prefix}{key}" not in keys and (reduced_child := remove_keys(child, keys, f"{prefix}{key}.")) is not None
    ]
    return spaces.Dict(children) if children else None
