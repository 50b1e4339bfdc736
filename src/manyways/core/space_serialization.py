"""Conversion of Gymnasium spaces to and from JSON."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Shaped

from manyways.core.errors import InputError

MAX_FLAT_SIZE = 2_000_000


def space_to_json(space: spaces.Space, path: str) -> dict[str, Any]:
    """Return the JSON schema of `space`, preserving key order. `path` names the space in error messages."""
    if isinstance(space, spaces.Dict):
        return {
            "kind": "dict",
            "parts": [[key, space_to_json(part, f"{path}.{key}")] for key, part in space.items()],
        }
    if isinstance(space, spaces.Tuple):
        return {"kind": "tuple", "parts": [space_to_json(part, f"{path}[{i}]") for i, part in enumerate(space)]}
    fields: dict[str, Any]
    if isinstance(space, spaces.Box):
        fields = {
            "kind": "box",
            "shape": space.shape,
            "low": _serialize_bound(space.low),
            "high": _serialize_bound(space.high),
        }
    elif isinstance(space, spaces.Discrete):
        fields = {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        fields = {"kind": "multi-discrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    elif isinstance(space, spaces.MultiBinary):
        fields = {"kind": "multi-binary", "n": space.n, "shape": space.shape}
    else:
        raise InputError(
            f"{path} is a {type(space).__name__} space, which is unsupported. Wrap the environment so "
            "that it uses Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        )
    return fields | {"dtype": str(space.dtype)}


def _serialize_bound(values: Shaped[np.ndarray, "..."]) -> float | list[Any]:
    is_constant = values.size and (values == values.flat[0]).all()
    return values.flat[0].item() if is_constant else values.tolist()


def space_from_json(schema: dict[str, Any]) -> spaces.Space:
    """Invert `space_to_json`."""
    if math.prod(schema.get("shape", ())) > MAX_FLAT_SIZE:
        raise InputError(f"A space of shape {schema['shape']} exceeds the limit of {MAX_FLAT_SIZE:,} elements.")
    match schema["kind"]:
        case "dict":
            return spaces.Dict([(key, space_from_json(part)) for key, part in schema["parts"]])
        case "tuple":
            return spaces.Tuple([space_from_json(part) for part in schema["parts"]])
        case "box":
            low, high = (np.full(schema["shape"], schema[bound], schema["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=schema["dtype"])
        case "discrete":
            return spaces.Discrete(schema["n"], start=schema["start"], dtype=schema["dtype"])
        case "multi-discrete":
            return spaces.MultiDiscrete(schema["n"], start=schema["start"], dtype=schema["dtype"])
        case "multi-binary":
            return spaces.MultiBinary(schema["n"])
    raise InputError(f"Unknown kind of space {schema['kind']!r}.")
