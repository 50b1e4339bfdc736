"""The default method: ADAP's penalty on a ball of latents whose axes spend the slack on visible differences."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from manyways.core.method import Lens, RunProperties
from manyways.core.transition import Transition
from manyways.methods.adap import Adap
from manyways.methods.preference import Preference, PreferenceState
from manyways.numerics.array_types import AnyArray


class AdapWithAxes(Preference, Adap):
    """`Preference` finds the axes. The penalty applies while the axes leave slack unspent, and fades as they use it.

    Different action distributions need not give different features, so the axes have the first claim on the slack.
    """

    def get_default_learner(self, run: RunProperties) -> str:
        return Adap.get_default_learner(self, run)

    def get_default_arguments(self, run: RunProperties) -> dict[str, Any]:
        return {}  # ADAP finds its axes also among named features

    def penalty(self, state: PreferenceState, batch: Transition, lens: Lens, key: PRNGKeyArray) -> ArrayLike:
        if not self.alpha:
            return 0.0
        return _compute_unspent_fraction(state, lens) * super().penalty(state, batch, lens, key)

    def metrics(self, state: PreferenceState, lens: Lens) -> Mapping[str, Float[AnyArray, ""]]:
        return {**super().metrics(state, lens), "alpha": self.alpha * _compute_unspent_fraction(state, lens)}


def _compute_unspent_fraction(state: PreferenceState, lens: Lens) -> Float[Array, ""]:
    """Return 1 if the worst axis end is as good as the anchor, falling to 0 at the target quality `setup.aim`."""
    return jnp.clip(state.controller.compute_error(lens.setup.aim, lens).min(), 0, 1)
