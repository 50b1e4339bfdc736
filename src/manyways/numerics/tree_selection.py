"""Elementwise selection between pytrees of NumPy or JAX arrays."""

from typing import TypeVar

import jax
from jaxtyping import Bool

from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_trailing_dims

Tree = TypeVar("Tree")


def select_where(condition: Bool[AnyArray, "..."], if_true: Tree, if_false: Tree) -> Tree:
    """`where` for two pytrees whose leading axes are those of `condition`."""
    xp = condition.__array_namespace__()
    return jax.tree.map(lambda new, old: xp.where(expand_trailing_dims(condition, old), new, old), if_true, if_false)
