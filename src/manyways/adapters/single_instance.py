"""Environments of which only one instance can exist at a time: their detection, and the sharing of that instance."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8

from manyways.adapters.random_episodes import (
    RandomStep,
    compute_fingerprint,
    iterate_random_steps,
    preserve_global_generators,
)
from manyways.adapters.sync_vector_env import SyncHostVectorEnv
from manyways.core.env import ArrayTree, Context, HostStep, HostVectorEnv, View
from manyways.core.errors import EnvError, InputError

_STEP_COUNT_BOUNDS = (3, 16)
_SECONDS_PER_FINGERPRINT = 0.1
_FIRST_SEED, _SECOND_SEED = range(2)


def find_single_instance_reason(first: SyncHostVectorEnv, step_seconds: float) -> str | None:
    """Open a second instance beside `first`. Return why the two cannot be used together, or None if they can."""
    step_count = int(np.clip(_SECONDS_PER_FINGERPRINT / max(step_seconds, 1e-9), *_STEP_COUNT_BOUNDS))
    # These precede the second constructor, which may itself take over a shared simulator.
    reference = _try_fingerprint(first, None, step_count)
    is_reproducible = reference is not None and reference == _try_fingerprint(first, None, step_count)
    try:
        second = first.open(first.source, first.spec, 1)
    except EnvError as error:
        return f"cannot be opened a second time ({type(error.__cause__).__name__}: {error.__cause__})"
    try:
        if _get_base_env(first.envs[0]) is _get_base_env(second.envs[0]):
            name = first.source.name
            raise InputError(f"{name} returns the same environment each time. It must return a new instance.")
        if not is_reproducible:
            return None
        interleaved = _try_fingerprint(first, second, step_count)
        # A difference must repeat, because it could also be a rare event from an unseeded generator.
        if interleaved != reference and interleaved == _try_fingerprint(first, second, step_count):
            return "has instances that share state, so that stepping one changes the episode of another"
        return None
    finally:
        with suppress(Exception):  # instances that share a simulator may fail to close it twice
            second.close()


def _try_fingerprint(envs: HostVectorEnv, other: HostVectorEnv | None, step_count: int) -> bytes | None:
    """Return the fingerprint of `envs` while `other` is stepped in between, or None if `envs` fails."""
    steps = iterate_random_steps(envs, _FIRST_SEED, {})
    if other is not None:
        steps = _interleave(steps, iterate_random_steps(other, _SECOND_SEED, {}))
    try:
        return compute_fingerprint(steps, step_count)
    except EnvError:  # training reports it
        return None


def _interleave(steps: Iterator[RandomStep], other_steps: Iterator[RandomStep]) -> Iterator[RandomStep]:
    for step in steps:
        # Sharing a random generator does not invalidate an episode.
        with preserve_global_generators(), suppress(EnvError):
            next(other_steps, None)
        yield step


def _get_base_env(env: Any) -> object:
    return getattr(env, "unwrapped", env)


class SharedInstance(HostVectorEnv):
    """One instance for training, evaluation and rendering. It is open while any caller of `open` has not closed it."""

    num_envs = 1

    def __init__(self, open_envs: Callable[[int], HostVectorEnv]) -> None:
        self._open_envs = open_envs
        self._reference_count = 0

    def open(self, num_envs: int) -> HostVectorEnv:
        if not self._reference_count:
            self._envs = self._open_envs(1)
            self.spec = self._envs.spec
        self._reference_count += 1
        return self

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        return self._envs.reset(env_indices, seeds, context)

    def step(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        return self._envs.step(action, active)

    def render(self, env_index: int) -> UInt8[np.ndarray, "height width 3"] | None:
        return self._envs.render(env_index)

    def close(self) -> None:
        if self._reference_count == 1:
            self._envs.close()
        self._reference_count = max(self._reference_count - 1, 0)
