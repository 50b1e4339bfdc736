"""DIAYN and its continuous variant, DIAYN*."""

from jaxtyping import Array, Float

from manyways.core.errors import InputError
from manyways.core.latents import Finite, Sphere
from manyways.core.method import DEFAULT_MEMBERS, Lens
from manyways.core.transition import Transition
from manyways.methods.discriminator import DiscriminatorMethod
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import masked_mean


class Diayn(DiscriminatorMethod):
    """DIAYN (Eysenbach et al., 2018), with the task reward added. It has no anchor."""

    def latents(self, members: int, size: int, anchored: bool) -> Finite:
        return Finite(members or DEFAULT_MEMBERS, anchored=False)


class DiaynStar(DiscriminatorMethod):
    """The ADAP paper's DIAYN*: the discriminator regresses a latent on the sphere, and the bonus has mean zero."""

    def latents(self, members: int, size: int, anchored: bool) -> Sphere:
        if members:
            raise InputError(
                f"diayn-star has a continuous latent, so it takes no `members`; got members={members}. "
                "Use method=diayn for a finite family."
            )
        return Sphere(size)

    def compute_score(
        self, prediction: Float[Array, "batch latent"], latent: Float[AnyArray, "batch latent"]
    ) -> Float[Array, " batch"]:
        return -((prediction - latent) ** 2).mean(-1)

    def compute_bonus(self, score: Float[Array, " batch"], batch: Transition, lens: Lens) -> Float[Array, " batch"]:
        return score - masked_mean(score, batch.valid)
