"""The defaults that DUPLEX, DOMiNO and SMERL share."""

from manyways.core.latents import Finite
from manyways.core.method import DEFAULT_MEMBERS, Method, RunProperties


class FiniteMethod(Method):
    """A method for a finite family whose first member is the anchor."""

    def get_default_learner(self, run: RunProperties) -> str:
        """Prefer SAC where it applies and environment steps are expensive."""
        return "sac" if run.has_bounded_continuous_actions and not run.is_jittable else "ppo"

    def latents(self, members: int, size: int, anchored: bool) -> Finite:
        return Finite(members or DEFAULT_MEMBERS)
