"""Operations on the state of any behavior policy."""

import jax
from jaxtyping import Bool

from manyways.core.transition import PolicyState
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_trailing_dims


def reset_policy_state(policy_state: PolicyState, continues: Bool[AnyArray, "*batch"]) -> PolicyState:
    """Zero the state of each agent whose episode does not continue. Accepts NumPy and JAX arrays."""
    if policy_state is None:  # avoids a tree traversal in the host collector's step loop
        return None
    xp = continues.__array_namespace__()
    return jax.tree.map(lambda field: xp.where(expand_trailing_dims(continues, field), field, 0), policy_state)
