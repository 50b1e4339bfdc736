"""How many episodes a report runs. Its clips are budgeted in video_clips.py."""

from typing import NamedTuple

import numpy as np

from manyways.core.task import Task
from manyways.evaluation.evaluator import get_episode_budget
from manyways.policy.family import Family

_MIN_SAMPLED_LATENTS = 8
_MAX_SAMPLED_LATENTS = 16
_MIN_EPISODES = 6  # for each latent; fewer cannot support a comparison of runs
_MAX_EPISODES = 32
_REFERENCE_POLICY_COUNT = 2  # the anchor and the random policy
_DEFAULT_BUDGET_FRACTION = 0.5  # of `get_episode_budget`
_SELECTION_EPISODE_FRACTION = 0.25
_EPISODE_TIME_FRACTION = 0.4  # of the report's time limit; clips take the rest
_POLICY_SECONDS_PER_STEP = 3e-5


class EpisodePlan(NamedTuple):
    sampled_count: int  # latents
    episode_count: int  # for each latent
    fits_time_limit: bool  # False if even the smallest useful plan takes too long


def plan_episodes(family: Family, task: Task, member_count: int, time_limit: float | None) -> EpisodePlan:
    """Divide the episode budget between sampled latents and `member_count` members.

    `time_limit` is the whole report's, in seconds.
    """
    episode_length = max(family.summary.get("episode_length", task.max_steps), 1)
    budget = _DEFAULT_BUDGET_FRACTION * get_episode_budget(task, episode_length)
    affordable_episodes = np.inf
    if time_limit is not None:
        if selection_episodes := family.summary.get("selection_episodes"):
            budget = min(budget, _SELECTION_EPISODE_FRACTION * selection_episodes)
        # For a JAX environment, the step budget already bounds the time.
        if not task.env_factory.is_jittable:
            episode_seconds = episode_length * estimate_step_seconds(family, task)
            affordable_episodes = _EPISODE_TIME_FRACTION * time_limit / episode_seconds
    budget = min(budget, affordable_episodes)

    if family.latents.is_finite:
        sampled_count = family.latents.size
        policy_count = sampled_count + 1
    else:
        other_count = member_count + _REFERENCE_POLICY_COUNT
        min_sampled_count = _MAX_SAMPLED_LATENTS if time_limit is None else _MIN_SAMPLED_LATENTS
        sampled_count = int(np.clip(budget / _MIN_EPISODES - other_count, min_sampled_count, _MAX_SAMPLED_LATENTS))
        policy_count = sampled_count + other_count
    episode_count = int(np.clip(budget / policy_count, _MIN_EPISODES, _MAX_EPISODES))
    return EpisodePlan(sampled_count, episode_count, policy_count * episode_count <= affordable_episodes)


def estimate_step_seconds(family: Family, task: Task) -> float:
    """Estimate the duration of one step of one instance, with its action. Training bounds it if it was not probed."""
    if task.env_factory.is_jittable:
        return _POLICY_SECONDS_PER_STEP
    step_seconds = task.env_factory.step_seconds
    if step_seconds is None:
        step_seconds = task.spec.agents * family.summary.get("seconds", 0) / max(family.summary.get("steps", 0), 1)
    return step_seconds + _POLICY_SECONDS_PER_STEP
