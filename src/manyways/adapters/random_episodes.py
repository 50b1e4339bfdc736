"""Short, reproducible random-policy episodes of one instance, in NumPy, for the checks that precede training."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from manyways.adapters.action_masks import sample_legal_action
from manyways.core.action_layout import ActionLayout
from manyways.core.env import HostVectorEnv


class RandomStep(NamedTuple):
    data: bytes  # the observations and rewards
    is_episode_end: bool = False


def iterate_random_steps(
    envs: HostVectorEnv, seed: int, context: Mapping[str, float], max_steps: int | None = None
) -> Iterator[RandomStep]:
    """Yield after each reset and each step, without end. Only the first instance's episodes are followed."""
    actions = ActionLayout.from_space(envs.spec.action_space, "action")
    rng = np.random.default_rng(seed)
    env_indices = np.arange(envs.num_envs)
    contexts = {name: np.full(envs.num_envs, value, np.float32) for name, value in context.items()}
    while True:
        seeds = rng.integers(2**32, size=envs.num_envs, dtype=np.uint32)
        envs.seed_all(seeds)
        view = envs.reset(env_indices, seeds, contexts)
        yield RandomStep(view.obs[0].tobytes())
        alive = np.asarray(view.alive)
        for step_count in itertools.count(1):
            mask = None if view.mask is None else np.asarray(view.mask)
            view, outcome = envs.step(sample_legal_action(actions, mask, alive.shape, rng), alive)
            ended = outcome.terminated if outcome.truncated is None else outcome.terminated | outcome.truncated
            alive = np.asarray(view.alive & ~ended)
            is_episode_end = not alive[0].any() or step_count == max_steps
            yield RandomStep(view.obs[0].tobytes() + outcome.reward[0].tobytes(), is_episode_end)
            if is_episode_end:
                break


def compute_fingerprint(steps: Iterable[RandomStep], step_count: int) -> bytes:
    """Return a hash of the first `step_count` steps, taken with seeded global random generators."""
    digest = hashlib.sha256()
    with preserve_global_generators():
        random.seed(0)
        np.random.seed(0)
        for step in itertools.islice(steps, step_count):
            digest.update(step.data)
    return digest.digest()


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the states of `random` and `numpy.random`, which many environments use, on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
