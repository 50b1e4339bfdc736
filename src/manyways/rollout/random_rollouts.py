"""Reproducible random-policy episodes, for probing an environment."""

import itertools
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float

from manyways.core.task import Task
from manyways.core.transition import PolicyAssignment, Transition
from manyways.policy.random_policy import RandomPolicy
from manyways.rollout.collector import RolloutCollector
from manyways.rollout.state import RolloutState


def sample_contexts(task: Task, collector: RolloutCollector) -> Float[np.ndarray, "envs all_contexts"]:
    uniform = np.random.default_rng(0).random((collector.num_envs, len(task.ranges)), np.float32)
    return task.scale_uniform_to_contexts(uniform)


def start_episodes(
    task: Task, collector: RolloutCollector, contexts: Float[np.ndarray, "envs all_contexts"], first_seed: int = 0
) -> RolloutState:
    """Reset every environment, with consecutive seeds."""
    num_envs = collector.num_envs
    seeds = np.arange(first_seed, first_seed + num_envs, dtype=np.uint32)
    assignment = PolicyAssignment.from_latents(np.zeros((num_envs, task.spec.agents, 1), np.float32))
    return collector.start(RandomPolicy(task.actions), seeds, contexts, assignment, np.ones(num_envs, bool))


def iterate_random_rollouts(
    task: Task, collector: RolloutCollector, contexts: Float[np.ndarray, "envs all_contexts"], first_seed: int = 0
) -> Iterator[Transition]:
    """Yield one episode of each environment, in chunks. `first_seed` determines the resets and the action noise."""
    state = start_episodes(task, collector, contexts, first_seed)
    for chunk_index in itertools.count(first_seed):
        if not collector.has_live_agents(state):
            return
        state, steps = collector.collect(state, RandomPolicy(task.actions), np.uint32(chunk_index))
        yield jax.device_get(steps)
