"""Action masks of Python environments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from manyways.core.action_layout import ActionLayout
from manyways.core.env import View
from manyways.core.errors import InputError
from manyways.core.observation_layout import MASK_KEY

MASK_METHOD = "action_masks"  # sb3-contrib's convention
_ABSENT = object()  # unlike a mask of None, which allows every action

MaskMethod = Callable[[], Any] | None


def find_mask(obs: object, info: Mapping[str, Any], mask_method: MaskMethod = None, default: object = None) -> Any:
    """Return the mask from a dict observation, else from `info`, else from `mask_method`, else `default`."""
    if isinstance(obs, Mapping) and MASK_KEY in obs:
        return obs[MASK_KEY]
    for key in (MASK_KEY, MASK_METHOD):
        if key in info:
            return info[key]
    return mask_method() if mask_method else default


@dataclass
class MaskReader:
    """Reads an environment's masks. If its first reset has one, every later observation needs one."""

    is_required: bool | None = None
    has_seen_mask: bool = False

    def read_mask(
        self, actions: ActionLayout, obs: object, info: Mapping[str, Any], mask_method: MaskMethod = None
    ) -> Bool[np.ndarray, " options"]:
        mask = find_mask(obs, info, mask_method, _ABSENT)
        is_present = mask is not _ABSENT
        self.has_seen_mask |= is_present
        if self.is_required is None:
            self.is_required = is_present
        if self.is_required and not is_present:
            raise InputError(
                f"`info` had {MASK_KEY!r} at the first reset but has none now. Return it at every step; None allows "
                "every action."
            )
        return actions.flatten_mask(mask if is_present else None)


def get_first_legal_action(actions: ActionLayout, view: View) -> Any:
    """Return an action for every agent slot: each choice's first legal option, and each range's midpoint."""
    scores = np.ones((*view.alive.shape, sum(actions.choices)))
    mask = None if view.mask is None else np.asarray(view.mask)
    return _decode_best_options(actions, scores, mask, np.zeros((*view.alive.shape, actions.continuous)))


def sample_legal_action(
    actions: ActionLayout,
    mask: Bool[np.ndarray, "*batch options"] | None,
    batch_shape: tuple[int, ...],
    rng: np.random.Generator,
) -> Any:
    """Sample elements of the action space, uniformly over the legal options and within the continuous bounds."""
    scores = rng.uniform(1, 2, (*batch_shape, sum(actions.choices)))
    return _decode_best_options(actions, scores, mask, rng.uniform(-1, 1, (*batch_shape, actions.continuous)))


def _decode_best_options(
    actions: ActionLayout,
    scores: Float[np.ndarray, "*batch options"],
    mask: Bool[np.ndarray, "*batch options"] | None,
    continuous: Float[np.ndarray, "*batch continuous"],
) -> Any:
    """Select the legal option with the highest score in each choice. The scores must be positive."""
    legal_scores = scores if mask is None else scores * mask
    choices = np.split(legal_scores, np.cumsum(actions.choices, dtype=int), axis=-1)[:-1]
    columns = [choice.argmax(-1)[..., None] for choice in choices]
    return actions.decode(np.concatenate([*columns, continuous], -1).astype(np.float32))
