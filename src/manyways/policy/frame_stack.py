"""Frame stacking: a policy state that holds the previous observations and actions of an agent episode."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Num, UInt8

from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.core.space_layout import one_hot
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_leading_dims
from manyways.numerics.stored_keys import stored_keys

MAX_HISTORY = 64

ArrayT = TypeVar("ArrayT", Array, np.ndarray)


@stored_keys("values", "pixels")
class FrameStackState(NamedTuple):
    """The memory vector of a `FrameStack`, split by dtype so that a stored pixel takes one byte."""

    values: Float[AnyArray, "*batch values"]
    pixels: UInt8[AnyArray, "*batch pixels"] | None  # None if the observation has no image


@dataclass(frozen=True)
class FrameStack:
    """Builds the stacked observation [o_t, a_t-1, d_t-1, ..., a_t-L+1, d_t-L+1], where L is `length`.

    d_k = o_k - o_k+1, so that the normalizer gives a small change its own scale. Pixels and entries bounded by
    [0, 1] are not differenced. Discrete actions are one-hot. Steps before the start of the episode are zeros.

    The memory vector is [1, a_t-1, o_t-1, a_t-2, d_t-2, ...], or all zeros at the start of an episode. Exported
    policies take it as one float32 array, and rollouts carry it as a `FrameStackState`. Every method accepts both
    NumPy and JAX arrays.
    """

    obs: ObsLayout
    actions: ActionLayout
    length: int = 1

    @cached_property
    def stacked_layout(self) -> ObsLayout:
        if self.length == 1:
            return self.obs
        action_parts = []
        if self.actions.choices:
            action_parts.append(spaces.Box(0, 1, (sum(self.actions.choices),)))
        if self.actions.continuous:
            action_parts.append(spaces.Box(-1, 1, (self.actions.continuous,)))
        previous_step = spaces.Tuple([*action_parts, self.obs.space])
        stacked_space = spaces.Tuple([self.obs.space, *[previous_step] * (self.length - 1)])
        return ObsLayout.from_space(stacked_space, "observation with its history")

    @cached_property
    def memory_size(self) -> int:
        return 1 + self.stacked_layout.size - self.obs.size

    def init_state(self, batch_shape: tuple[int, ...]) -> FrameStackState | None:
        if self.length == 1:
            return None
        return self._memory_to_state(np.zeros((*batch_shape, self.memory_size), np.float32))

    def stack(self, obs: Num[ArrayT, "*batch obs"], state: FrameStackState | None) -> Num[ArrayT, "*batch stacked"]:
        """Return the stacked observation. If `state` is None, `obs` is taken to be complete already."""
        if state is None:
            return obs
        xp = obs.__array_namespace__()
        return self.stack_memory(obs, xp.concatenate(self._get_memory_segments(state), -1))

    def advance_state(
        self, obs: Num[ArrayT, "*batch obs"], state: FrameStackState | None, action: Float[ArrayT, "*batch action"]
    ) -> FrameStackState | None:
        """Return the state after taking the raw `action` at `obs`."""
        if state is None:
            return None
        return self._memory_to_state(self.update_memory(self.stack(obs, state), action))

    def stack_memory(
        self, obs: Num[ArrayT, "*batch obs"], memory: Float[ArrayT, "*batch memory"] | None = None
    ) -> Num[ArrayT, "*batch stacked"]:
        """Return the stacked observation, given the memory vector or None at the start of an episode."""
        if self.length == 1:
            return obs
        xp = obs.__array_namespace__()
        obs = obs.astype(np.float32)
        if memory is None:
            memory = xp.zeros((*obs.shape[:-1], self.memory_size), np.float32)
        split_indices = np.cumsum([1, self._encoded_action_size, self.obs.size])
        has_previous, previous_action, previous_obs, older_steps = xp.split(memory, split_indices, -1)
        difference = previous_obs - has_previous * obs * expand_leading_dims(self._is_differenced, obs)
        return xp.concatenate([obs, previous_action, difference, older_steps], -1)

    def update_memory(
        self, stacked_obs: Float[ArrayT, "*batch stacked"], action: Float[ArrayT, "*batch action"]
    ) -> Float[ArrayT, "*batch memory"]:
        """Return the memory vector after taking the raw `action` at `stacked_obs`."""
        xp = stacked_obs.__array_namespace__()
        choices = self.actions.choices
        parts = [xp.ones_like(stacked_obs[..., :1])]
        if choices:
            parts.append(one_hot(action, choices))
        if self.actions.continuous:
            parts.append(action[..., len(choices) :].clip(-1, 1))
        oldest_step_start = self.stacked_layout.size - self._encoded_action_size - self.obs.size
        parts.append(stacked_obs[..., :oldest_step_start])
        return xp.concatenate([part.astype(np.float32) for part in parts], -1)

    def split_stacked(
        self, stacked_obs: Num[np.ndarray, "*batch stacked"]
    ) -> tuple[Num[np.ndarray, "*batch obs"], FrameStackState | None]:
        """Invert `stack`, up to one float32 rounding of o_t-1. Format-1 checkpoints hold stacked observations."""
        if self.length == 1:
            return stacked_obs, None
        split_indices = np.cumsum([self.obs.size, self._encoded_action_size, self.obs.size])
        obs, previous_action, difference, older_steps = np.split(stacked_obs.astype(np.float32), split_indices, -1)
        # An all-zero history stacks to the same result whether or not a step preceded it.
        has_previous = stacked_obs[..., self.obs.size :].any(-1, keepdims=True)
        previous_obs = difference + has_previous * obs * self._is_differenced
        memory = np.concatenate([has_previous, previous_action, previous_obs, older_steps], -1, dtype=np.float32)
        return obs.astype(self.obs.dtype), self._memory_to_state(memory)

    @cached_property
    def _encoded_action_size(self) -> int:
        return sum(self.actions.choices) + self.actions.continuous

    @cached_property
    def _is_differenced(self) -> np.ndarray:
        return ~(self.obs.is_pixel | self.obs.in_unit_range)

    @cached_property
    def _segments(self) -> list[tuple[bool, int]]:
        """(is_pixel, size) for each run of pixel or non-pixel entries in the memory vector."""
        is_pixel = [False, *self.stacked_layout.is_pixel[self.obs.size :].tolist()]
        return [(flag, len(list(run))) for flag, run in groupby(is_pixel)]

    def _memory_to_state(self, memory: Float[AnyArray, "*batch memory"]) -> FrameStackState:
        if not self.obs.images:
            return FrameStackState(memory, None)
        xp = memory.__array_namespace__()
        segments = xp.split(memory, np.cumsum([size for _, size in self._segments[:-1]]), -1)
        # The first segment holds the has-previous flag, and the two kinds alternate.
        return FrameStackState(xp.concatenate(segments[::2], -1), xp.concatenate(segments[1::2], -1).astype(np.uint8))

    def _get_memory_segments(self, state: FrameStackState) -> list[Float[AnyArray, "*batch _"]]:
        if state.pixels is None:
            return [state.values]
        sources = {False: state.values, True: state.pixels}
        offsets = {False: 0, True: 0}
        segments: list[AnyArray] = []
        for is_pixel, size in self._segments:
            start = offsets[is_pixel]
            segments.append(sources[is_pixel][..., start : start + size].astype(np.float32))
            offsets[is_pixel] += size
        return segments
