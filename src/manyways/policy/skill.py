"""Skill levels: the measured handicap at which a latent has each quality, and a policy that applies it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from manyways.core.errors import InputError
from manyways.core.latents import ArrayT
from manyways.core.transition import PolicyInputs, PolicyState
from manyways.numerics.arrays import expand_leading_dims
from manyways.policy.policy import Policy
from manyways.storage.headers import StoredSkillCalibration

FULL_SKILL = 1.0
SKILL_LEVELS = np.linspace(0, FULL_SKILL, 21, dtype=np.float32)
_MIN_SQUARED_DISTANCE = 1e-8  # keeps the weight of a calibrated latent finite


@dataclass(frozen=True, eq=False)
class SkillCalibration:
    """The result of `manyways.calibrate_skill`. It describes one set of weights in one environment."""

    latents: Float[np.ndarray, "latents latent"]
    handicaps: Float[np.ndarray, "latents levels"]  # at `SKILL_LEVELS`; see `Distribution.with_handicap`
    highest_qualities: Float[np.ndarray, " latents"]  # with no handicap
    lowest_qualities: Float[np.ndarray, " latents"]  # with the largest handicap
    half_widths: Float[np.ndarray, " latents"]  # of the 95% confidence interval of the quality at a skill level
    episode_count: int  # for each latent
    measured_in: str | None = None  # the environment of the episodes, if it is not the one of training

    def compute_handicap(
        self, latent: Float[ArrayT, "*#batch latent"], skill: Float[ArrayT, "*#batch"]
    ) -> Float[ArrayT, "*batch"]:
        """Interpolate `handicaps`: linearly in `skill`, and with weights 1 / distance^4 between `latents`.

        It accepts NumPy and JAX arrays, and uses only operations that every export format has.
        """
        xp = latent.__array_namespace__()
        expanded_latent = latent[..., None, :]
        offsets = expanded_latent - expand_leading_dims(self.latents, expanded_latent)
        squared_distances = (offsets * offsets).sum(-1) + _MIN_SQUARED_DISTANCE
        weights = 1 / (squared_distances * squared_distances)
        handicaps = weights / weights.sum(-1)[..., None] @ self.handicaps
        expanded_skill = skill.clip(0, FULL_SKILL)[..., None]
        level_distances = xp.abs(expanded_skill - expand_leading_dims(SKILL_LEVELS, expanded_skill))
        level_weights = xp.maximum(1 - level_distances * (len(SKILL_LEVELS) - 1), 0)
        return cast(ArrayT, (level_weights * handicaps).sum(-1).clip(0, 1))

    def as_json(self, member_latents: Mapping[str, Float[np.ndarray, " latent"]]) -> dict[str, Any]:
        """Summarize the calibration, with the results of those `member_latents` that it measured."""
        members = {
            name: {
                "lowest_quality": float(self.lowest_qualities[index]),
                "highest_quality": float(self.highest_qualities[index]),
                "margin": float(self.half_widths[index]),
            }
            for name, latent in member_latents.items()
            for index in np.flatnonzero((self.latents == latent).all(1))
        }
        return {
            "members": members,
            "latent_count": len(self.latents),
            "episodes": self.episode_count,
            "measured_in": self.measured_in,
        }

    def to_stored(self) -> StoredSkillCalibration:
        return StoredSkillCalibration(
            latents=self.latents.tolist(),
            handicaps=self.handicaps.tolist(),
            highest_qualities=self.highest_qualities.tolist(),
            lowest_qualities=self.lowest_qualities.tolist(),
            half_widths=self.half_widths.tolist(),
            episode_count=self.episode_count,
            measured_in=self.measured_in,
        )

    @classmethod
    def from_stored(cls, stored: StoredSkillCalibration, latent_size: int) -> Self:
        count = len(stored.latents)
        latents = np.array(stored.latents, np.float32).reshape(count, latent_size)
        handicaps = np.array(stored.handicaps, np.float32).reshape(count, len(SKILL_LEVELS))
        if not (count and np.isfinite(latents).all() and _is_in_unit_interval(handicaps)):
            raise ValueError("skill_calibration must have finite latents, with handicaps from 0 to 1")
        return cls(
            latents=latents,
            handicaps=handicaps,
            highest_qualities=np.reshape(stored.highest_qualities, count),
            lowest_qualities=np.reshape(stored.lowest_qualities, count),
            half_widths=np.reshape(stored.half_widths, count),
            episode_count=stored.episode_count,
            measured_in=stored.measured_in,
        )


def validate_skill(
    calibration: SkillCalibration | None, skill: object, *, allow_batch: bool = False
) -> Float[np.ndarray, "*batch"] | None:
    """Return `skill` as an array, or None if it is full skill, which needs no `calibration`."""
    if _is_default(skill):
        return None
    try:
        values = np.asarray(skill)
    except ValueError:  # a ragged list
        values = np.asarray(None)
    if values.dtype.kind not in "fiu" or values.ndim > allow_batch or not _is_in_unit_interval(values):
        raise InputError(f"skill must be a number from 0 (a random policy's quality) to 1; got {skill!r:.80}.")
    if (values == FULL_SKILL).all():
        return None
    require_calibration(calibration, skill)
    return values.astype(np.float32)


def require_calibration(calibration: SkillCalibration | None, skill: object) -> SkillCalibration:
    if calibration is None:
        raise InputError(
            f"skill={skill!r:.80} requires skill levels, which have not been measured for this family's weights. "
            "Run `manyways calibrate RUN`, or call manyways.calibrate_skill(family)."
        )
    return calibration


def find_handicap(
    calibration: SkillCalibration | None, latent: Float[np.ndarray, "*batch latent"], skill: ArrayLike
) -> Float[np.ndarray, "*batch"] | None:
    """Return the handicap of each latent at `skill`, which is one number or one for each. None stands for zeros."""
    if _is_default(skill):
        return None
    values = validate_skill(calibration, skill, allow_batch=latent.ndim > 1)
    if np.shape(skill) not in ((), latent.shape[:-1]):
        raise InputError(f"skill must be one number, or have the shape {latent.shape[:-1]}; got {np.shape(skill)}.")
    if calibration is None or values is None:
        return None
    return calibration.compute_handicap(latent, values)


def _is_default(skill: object) -> bool:
    """A test without NumPy, which would add to the latency of every action."""
    return isinstance(skill, float) and skill == FULL_SKILL


def _is_in_unit_interval(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


class SkillLimitedPolicy(eqx.Module):
    """A `BehaviorPolicy` that plays every latent of `policy` at one skill."""

    policy: Policy
    calibration: SkillCalibration = eqx.field(static=True)
    skill: float = eqx.field(static=True)

    @property
    def noise_size(self) -> int:
        return self.policy.noise_size

    def init_state(self, batch_shape: tuple[int, ...]) -> PolicyState:
        return self.policy.init_state(batch_shape)

    def act(
        self, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "batch noise"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"], PolicyState]:
        handicap = self.calibration.compute_handicap(inputs.latent, jnp.full(noise.shape[:-1], self.skill))
        distribution = self.policy.compute_step_distribution(inputs, policy_state).with_handicap(handicap)
        action, log_prob = distribution.sample(noise)
        return action, log_prob, self.policy.advance_state(inputs.obs, policy_state, action)
