"""Decides whether a run trains against a pool of snapshots, and supplies the defaults of one that does."""

import math
from collections.abc import Mapping
from typing import Any

from manyways.config.schema import Config
from manyways.core.config_base import deep_merge
from manyways.core.task import Task
from manyways.policy.pool_policy import MIN_GROUPS, PoolLayout

_DEFAULT_POOL_SIZE = 16
_MIN_DEFAULT_ENVS = 32  # a quarter of them gives four opponents, each as both agents of a two-player game
_MAX_CHEAP_STEP_SECONDS = 0.01  # a slower environment may be a simulator, of which more instances are costly


def describe_pool_obstacle(config: Config, task: Task) -> str | None:
    """Return why the run cannot use a pool, or None if it can."""
    if config.teams:
        return None
    if task.spec.agents == 1:
        return "the family controls only one agent"
    if task.spec.rewards == "shared":
        return "the agents share their reward, so none is an opponent"
    if _build_layout(config, task).num_groups < MIN_GROUPS:
        min_envs = math.ceil(MIN_GROUPS / config.self_play.fraction)
        return f"a pool needs {config.learner}.envs of at least {min_envs}; got {config.learner_settings.envs}"
    return None


def build_pool_layout(config: Config, task: Task) -> PoolLayout | None:
    """Return the layout of a run whose own snapshots control some of its agents, or None for any other run."""
    if not config.self_play.pool or config.teams or describe_pool_obstacle(config, task):
        return None
    return _build_layout(config, task)


def add_self_play_defaults(defaults: Mapping[str, Any], values: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """Return a new run's `defaults`, with a pool if it has teams or a zero-sum game. `values` are the user's."""
    if not values.get("teams") and task.spec.rewards != "zero-sum":
        return dict(defaults)
    pool_defaults = deep_merge(defaults, {"self_play": {"pool": _DEFAULT_POOL_SIZE}})
    config = Config.parse(deep_merge(pool_defaults, values))
    settings = config.learner_settings
    can_add_envs = (
        config.learner == "ppo"
        and task.fixed_num_envs is None
        and (task.env_factory.step_seconds or 0) < _MAX_CHEAP_STEP_SECONDS
        and not {"envs", "rollout"} & set(values.get("ppo", ()))
    )
    # Also without a pool, so that `self_play.pool` alone does not change the batch.
    if can_add_envs and not config.teams and settings.envs < _MIN_DEFAULT_ENVS:
        rollout = math.ceil(settings.rollout * settings.envs / _MIN_DEFAULT_ENVS)
        pool_defaults = deep_merge(pool_defaults, {"ppo": {"envs": _MIN_DEFAULT_ENVS, "rollout": rollout}})
        config = Config.parse(deep_merge(pool_defaults, values))
    return dict(defaults) if describe_pool_obstacle(config, task) else pool_defaults


def _build_layout(config: Config, task: Task) -> PoolLayout:
    return PoolLayout.from_fraction(config.learner_settings.envs, task.spec.agents, config.self_play.fraction)
