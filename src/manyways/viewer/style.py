"""The latent that a panel shows, and how a member, feature targets or latent axes determine it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from manyways.core.errors import InputError
from manyways.core.latents import Ball, Finite, LatentSpace
from manyways.policy.family import Family


@dataclass(frozen=True, eq=False)
class Style:
    latent: Float[np.ndarray, " latent"]
    member: str | None = None  # the name, if the latent is a member's
    targets: Mapping[str, float] = field(default_factory=dict)  # the mean features that chose the latent


def get_member_style(family: Family, name: str) -> Style:
    return Style(family.latent(name), member=name)


def find_target_style(family: Family, targets: Mapping[str, float]) -> Style:
    feature_map = family.get_feature_map()
    feature_map.check_targets(targets)
    return Style(feature_map.find_nearest_latent(targets), targets=targets)


def choose_unused_style(family: Family, styles: Sequence[Style]) -> Style:
    """Return the first member that is not among `styles`, or else a sampled latent."""
    used_names = {style.member for style in styles}
    for name in family.members:
        if name not in used_names:
            return get_member_style(family, name)
    if not styles and family.anchor is not None:
        return Style(family.anchor)
    return Style(family.sample(1, seed=len(styles))[0])


def transfer_style(style: Style, family: Family) -> Style:
    """Return the style of a reloaded `family` that corresponds to `style`."""
    if style.member is not None and style.member in family.members:
        return Style(family.latent(style.member), style.member, style.targets)
    ranges = family.feature_map.ranges if family.feature_map else {}
    targets = {name: float(np.clip(value, *ranges[name])) for name, value in style.targets.items() if name in ranges}
    return find_target_style(family, targets) if targets else Style(style.latent)


def set_latent_axes(
    space: LatentSpace, latent: Float[np.ndarray, " latent"], first_axis: int, values: Sequence[float]
) -> Float[np.ndarray, " latent"]:
    """Return `latent` with `values` from `first_axis` on, and with its other axes scaled to keep it in `space`."""
    end_axis = first_axis + len(values)
    if end_axis > space.size:
        raise InputError(f"A latent axis must be under {space.size}; got {end_axis - 1}.")
    fixed_part = np.zeros(space.size, np.float32)
    fixed_part[first_axis:end_axis] = values
    if isinstance(space, Finite):
        return space.project(fixed_part)
    is_free = np.ones(space.size, bool)
    is_free[first_axis:end_axis] = False
    free_part = latent * is_free
    available_norm = np.sqrt(max(1 - float(fixed_part @ fixed_part), 0))
    if isinstance(space, Ball) and np.linalg.norm(free_part) <= available_norm:
        return space.project(fixed_part + free_part)
    direction = free_part if free_part.any() else is_free.astype(np.float32)
    return space.project(fixed_part + available_norm * direction / (np.linalg.norm(direction) or 1))
