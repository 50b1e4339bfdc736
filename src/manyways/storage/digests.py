"""SHA-256 digests of arrays."""

import hashlib
from collections.abc import Iterable, Mapping

import numpy as np


def compute_checksum(header_text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """The checksum of a file's header, keys and arrays."""
    checksum = hashlib.sha256(header_text.encode())
    for key, array in sorted(arrays.items()):
        checksum.update(f"{key} {array.dtype} {array.shape}".encode())
        checksum.update(array.reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()


def compute_values_digest(arrays: Iterable[np.ndarray]) -> str:
    """A digest that depends on neither the keys nor the order of the arrays, so that a migration leaves it valid."""
    array_digests = sorted(compute_checksum("", {"": array}) for array in arrays)
    return hashlib.sha256("".join(array_digests).encode()).hexdigest()
