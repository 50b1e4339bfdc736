"""Array types for annotations. Importing this module does not import JAX.

Annotate shapes with jaxtyping: `Float[Array, "batch features"]` in jitted code, `Float[np.ndarray, ...]` on the
host, and `Float[AnyArray, ...]` in code that serves both.
"""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import jax

    AnyArray: TypeAlias = jax.Array | np.ndarray
else:
    AnyArray = np.ndarray  # annotations are not checked at run time, and `latent_search` must not load JAX
