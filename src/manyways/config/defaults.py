"""The defaults that depend on the task. Learners and methods declare their own; this module merges them."""

import math
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

from manyways.config.overrides import expand_recipe
from manyways.config.schema import Config
from manyways.core.config_base import deep_merge
from manyways.core.errors import make_unknown_name_error
from manyways.core.latents import Ball
from manyways.core.method import Method, RunProperties
from manyways.core.task import Task
from manyways.learners.ppo import PPOSettings
from manyways.learners.registry import LEARNERS
from manyways.rollout.memory import fit_default_rollout

_NEW_RUN_NETWORK = {"normalizer": "robust"}  # the field's own default is for stored configs
_BALL_NETWORK = {"kind": "modulated"}
_MODULATION_DECAY = 0.5
_SHARING = 0.75
_MIN_SHARING_EPOCHS = 4  # with fewer, most steps would never be trained on with their own latent
# With a shared output layer, the gradient that moves a member away from the anchor moves the anchor too.
_FINITE_FAMILY_NETWORK = {"kind": "concatenation", "member_heads": True}
# At the full rate, a trained policy drifts so far that its members exchange or lose their styles.
_WARM_START_LEARNING_RATE_DIVISOR = 10


def apply_default_method(values: Mapping[str, Any]) -> dict[str, Any]:
    """If the user's `values` name features but no method, add the method that gives those features a purpose."""
    features = values.get("features")
    if "method" in values or features is None or (isinstance(features, Sized) and not len(features)):
        return dict(values)
    is_finite = expand_recipe(values).get("members") or "duplex" in values
    return {**values, "method": "duplex" if is_finite else "preference"}


def get_run_properties(config: Config, task: Task) -> RunProperties:
    return RunProperties(
        learner=config.learner,
        is_jittable=task.env_factory.is_jittable,
        has_bounded_continuous_actions=not task.actions.choices and task.actions.bounded,
        has_selected_features=bool(config.features),
        feature_count=len(task.features),
        has_floor=config.quality is not None,
        has_member_count=config.members is not None,
    )


def get_warm_start_defaults(start_config: Config) -> dict[str, Any]:
    """Return the config-shaped settings that a warm start changes in `start_config`, unless the user sets them."""
    settings = start_config.learner_settings
    max_learning_rate = type(settings)().learning_rate / _WARM_START_LEARNING_RATE_DIVISOR
    return {start_config.learner: {"learning_rate": min(settings.learning_rate, max_learning_rate)}}


def resolve_defaults(config: Config, task: Task, method: Method) -> dict[str, Any]:
    """Return the config-shaped defaults of a new run. `config` holds what the user has set."""
    run = get_run_properties(config, task)
    if "learner" not in config.model_fields_set:
        run = replace(run, learner=method.get_default_learner(run))
    defaults: dict[str, Any] = {"method": config.method, "learner": run.learner}
    if method_arguments := method.get_default_arguments(run):
        defaults[config.method_table] = method_arguments
        method = method.model_copy(update=method_arguments | method.model_dump(exclude_unset=True))
    latents = method.latents(config.members or 0, config.network.latent_size, True)
    if latents.is_finite:
        defaults["network"] = _FINITE_FAMILY_NETWORK
    # The papers' methods keep the observation itself as their features.
    if (isinstance(latents, Ball) or config.method == "plain") and not (config.features or task.spec.features):
        defaults["observation_magnitudes"] = True
    if run.learner not in LEARNERS:
        raise make_unknown_name_error("learner", run.learner, LEARNERS)
    defaults = deep_merge(defaults, LEARNERS[run.learner].get_config_defaults(task))
    rollout_size = fit_default_rollout(task, config.history, defaults[run.learner])
    if run.learner == "ppo":
        rollout_size |= _keep_minibatch_size(defaults["ppo"], rollout_size)
    defaults = deep_merge(defaults, {run.learner: rollout_size, "network": _NEW_RUN_NETWORK})
    return deep_merge(defaults, _get_ball_defaults(config, run)) if isinstance(latents, Ball) else defaults


def _keep_minibatch_size(defaults: Mapping[str, int], rollout_size: Mapping[str, int]) -> dict[str, int]:
    """A rollout that was reduced to fit in memory has a large network, whose gradient steps dominate the time."""
    fraction = rollout_size["envs"] * rollout_size["rollout"] / (defaults["envs"] * defaults["rollout"])
    return {"minibatches": math.ceil(fraction * defaults.get("minibatches", PPOSettings().minibatches))}


def _get_ball_defaults(config: Config, run: RunProperties) -> dict[str, Any]:
    defaults: dict[str, Any] = {"network": _BALL_NETWORK}
    if run.learner == "ppo":
        can_share = config.ppo.epochs >= _MIN_SHARING_EPOCHS and not config.network.recurrent
        defaults["ppo"] = {"modulation_decay": _MODULATION_DECAY, "sharing": _SHARING if can_share else 0.0}
    return defaults
