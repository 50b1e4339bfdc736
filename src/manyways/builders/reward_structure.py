"""Infers whether agents share their reward or compete for it, for an environment that does not declare it."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

import numpy as np
from jaxtyping import Float

from manyways.core.task import Task
from manyways.core.transition import Transition
from manyways.rollout.collector import RolloutCollector, make_collector
from manyways.rollout.random_rollouts import iterate_random_rollouts, sample_contexts

_NUM_ENVS = 4
_CHUNK_STEPS = 25
# Env steps. The minimum gives rare individual rewards a chance to appear beside a dense shared one.
_MIN_STEPS = 400
_MAX_STEPS = 20_000
_MAX_SECONDS = 10  # lowers both on a slow environment
# An event is a step with a reward other than the most common one. Only events are evidence.
_SUFFICIENT_EVENTS = 10
_MIN_EVENTS = 3  # for any structure but "individual"
# Above 0, because environments such as simple_spread add a small per-agent term to the team's reward.
_MAX_BETWEEN_AGENT_VARIANCE_FRACTION = 0.1
# Of the variance that the sum would have if the agents' rewards were independent.
_MAX_SUM_VARIANCE_FRACTION = 0.1

RewardStructure = Literal["individual", "shared", "zero-sum"]
StepRewards = Float[np.ndarray, "steps agents"]  # NaN for an agent that is not alive


def infer_reward_structure(task: Task) -> RewardStructure:
    """Run random-policy episodes until their rewards decide. Warn, and assume "individual", if they never do."""
    if task.spec.agents == 1:
        return "individual"
    step_seconds = task.env_factory.step_seconds
    max_steps = min(_MAX_STEPS, _MAX_SECONDS / step_seconds) if step_seconds else _MAX_STEPS
    rewards = np.zeros((0, task.spec.agents))
    step_count = 0
    with closing(make_collector(task, _NUM_ENVS, _CHUNK_STEPS, None)) as collector:
        for chunk in _iterate_chunks(task, collector):
            step_rewards = np.where(chunk.valid, chunk.reward, np.nan).reshape(-1, task.spec.agents)
            has_several_agents = np.isfinite(step_rewards).sum(1) > 1
            rewards = np.concatenate([rewards, step_rewards[has_several_agents]])
            step_count += len(step_rewards)
            if step_count >= max_steps or (step_count >= _MIN_STEPS and _count_events(rewards) >= _SUFFICIENT_EVENTS):
                break
    if structure := classify_rewards(rewards):
        return structure
    warnings.warn(
        f"The rewards of {task.name} varied too little in {step_count:,} random steps to tell whether its agents share "
        "them. Assuming rewards=individual; set rewards=shared if the agents are one team.",
        stacklevel=2,
    )
    return "individual"


def classify_rewards(rewards: StepRewards) -> RewardStructure | None:
    """Return "shared" if a step's rewards are about equal, or "zero-sum" if their sum is about constant.

    Return None without enough evidence.
    """
    event_count = _count_events(rewards)
    if not event_count:
        return None
    structure: RewardStructure
    independent_sum_variance = np.nanvar(rewards[:, np.isfinite(rewards).any(0)], axis=0).sum()
    if np.nanvar(rewards, axis=1).mean() < _MAX_BETWEEN_AGENT_VARIANCE_FRACTION * np.nanvar(rewards):
        structure = "shared"
    elif np.nansum(rewards, axis=1).var() < _MAX_SUM_VARIANCE_FRACTION * independent_sum_variance:
        structure = "zero-sum"
    else:
        return "individual"
    return structure if event_count >= _MIN_EVENTS else None


def _count_events(rewards: StepRewards) -> int:
    if not rewards.size:
        return 0
    is_alive = np.isfinite(rewards)
    values, counts = np.unique(rewards[is_alive], return_counts=True)
    return int((is_alive & (rewards != values[counts.argmax()])).any(1).sum())


def _iterate_chunks(task: Task, collector: RolloutCollector) -> Iterator[Transition]:
    """Yield chunks of one batch of episodes after another, each with new seeds."""
    contexts = sample_contexts(task, collector)
    for first_seed in range(0, _MAX_STEPS, collector.num_envs):
        yield from iterate_random_rollouts(task, collector, contexts, first_seed)
