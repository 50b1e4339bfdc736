"""The part of a learner's state that a warm start copies from the earlier run's checkpoint."""

import math
import warnings
from contextlib import suppress
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from manyways.builders.run_spec import RunSpec
from manyways.config.code_references import strip_module
from manyways.config.schema import Config
from manyways.core.errors import InputError
from manyways.core.transition import Transition
from manyways.learners.base import Learner
from manyways.learners.registry import LearnerState
from manyways.methods.adap_with_floor import AdapState
from manyways.methods.preference import PreferenceState
from manyways.numerics.seeding import derive_seed
from manyways.storage.headers import CheckpointHeader
from manyways.storage.run_directory import RunDirectory
from manyways.storage.serialization import flatten_with_keys, load_arrays, restore_pytree
from manyways.training.reward_units import convert_reward_units, fit_value_map
from manyways.training.trainer import Trainer

_FEATURE_FIELDS = ("statistics", "method_state")
_CRITIC_FIELDS = ("critic", "critics")
_MIN_CALIBRATION_STEPS = 64  # of each env instance
_CALIBRATION_SEED = 5  # the first branch of the run's seed that `Trainer` does not use


def apply_warm_start(trainer: Trainer) -> None:
    """Give a new `trainer` the state of its start family, if it has one, in the units of the new reward."""
    if trainer.run_spec.start_family is None:
        return
    inherited = load_inherited_fields(trainer.run_spec, trainer.learner, trainer.learner_state)
    trainer.learner_state = trainer.learner_state._replace(**inherited)
    if any(field in inherited for field in _CRITIC_FIELDS):
        _calibrate_reward_units(trainer)


def load_inherited_fields(run_spec: RunSpec, learner: Learner, state: LearnerState) -> dict[str, PyTree]:
    """Return `learner.inherited_fields` from the start family's checkpoint. Warn of any that it cannot supply."""
    start_family = run_spec.start_family
    assert start_family is not None
    start_config = Config.parse(start_family.config)
    template = _remove_new_parts(state, run_spec.config, start_config)
    fields = [field for field in learner.inherited_fields if jax.tree.leaves(getattr(template, field))]
    run_directory = RunDirectory.from_family(start_family)
    if run_directory is None or not run_directory.checkpoint.exists():
        _warn_not_inherited(learner, fields, "start_from has no checkpoint")
        return {}
    if "fallback" in start_family.summary:
        _warn_not_inherited(learner, fields, "the checkpoint of start_from has the state after its collapse")
        return {}
    if _have_features_changed(run_spec.config, start_config):
        _warn_not_inherited(learner, [field for field in fields if field in _FEATURE_FIELDS], "the features changed")
        fields = [field for field in fields if field not in _FEATURE_FIELDS]

    path = run_directory.checkpoint
    arrays, _ = load_arrays(path, CheckpointHeader, expected_keys=flatten_with_keys({"learner": state}).keys())
    inherited = {}
    for field in fields:
        with suppress(InputError):  # reported below
            inherited[field] = eqx.combine(_restore_field(template, field, arrays, path), getattr(state, field))
    if mismatched := [field for field in fields if field not in inherited]:
        _warn_not_inherited(learner, mismatched, f"{path} has no arrays of the new run's shapes")
    return inherited


def _remove_new_parts(state: PyTree, config: Config, start_config: Config) -> LearnerState:
    """Replace with None what describes the old environment's episodes, or starts at a setting that has changed."""
    method_state = state.method_state
    if type(state.method_state) is PreferenceState:
        features = method_state.features._replace(log=None, sums=None, sums_before_rollout=None)
        method_state = method_state._replace(controller=None, features=features)
    if type(state.method_state) is AdapState and config.adap.alpha != start_config.adap.alpha:
        method_state = method_state._replace(alpha=None)
    if config.learner == "sac" and config.sac.temperature != start_config.sac.temperature:
        state = state._replace(log_temperature=None)
    statistics = state.statistics._replace(returns=None, random_returns=None)
    template: LearnerState = state._replace(statistics=statistics, method_state=method_state)
    return template


def _have_features_changed(config: Config, start_config: Config) -> bool:
    """A feature function is identified by its name, because its file may have moved."""
    function = config.get_code_reference("features")
    start_function = start_config.get_code_reference("features")
    if function and start_function:
        return strip_module(function) != strip_module(start_function)
    return config.features != start_config.features


def _restore_field(state: LearnerState, field: str, arrays: dict[str, np.ndarray], path: Path) -> PyTree:
    other_fields: dict[str, PyTree] = {name: None for name in state._fields if name != field}
    restored = restore_pytree({"learner": state._replace(**other_fields)}, arrays, path)
    return getattr(restored["learner"], field)


def _warn_not_inherited(learner: Learner, fields: list[str], reason: str) -> None:
    descriptions = ", ".join(learner.inherited_fields[field] for field in fields)
    warnings.warn(f"The warm start keeps the policy but does not inherit {descriptions}: {reason}.", stacklevel=2)


def _calibrate_reward_units(trainer: Trainer) -> None:
    """Roll out the old policy, compare its rewards with the old critic's values, and restart the episodes."""
    config = trainer.run_spec.config
    settings = config.learner_settings
    state, replay = trainer.learner.detach_replay(trainer.learner_state)

    @jax.jit
    def predict_values(state: LearnerState, rollout: Transition) -> Float[Array, "2 time slots"]:
        lens = trainer.learner.build_lens(state)
        batch = rollout.flatten()
        values = [lens.values(part, part.latent)["task"] for part in (batch, state.policy.advance_batch(batch))]
        return jnp.stack(values).reshape(2, *rollout.valid.shape)

    rollout_state = trainer.rollout_state
    rollouts = []
    values = []
    for index in range(math.ceil(_MIN_CALIBRATION_STEPS / settings.rollout)):
        seed = derive_seed(config.seed, _CALIBRATION_SEED, index)
        rollout_state, rollout = trainer.collector.collect(rollout_state, state.policy, seed)
        values.append(predict_values(state, rollout))
        rollouts.append(
            jax.tree.map(lambda field: field[..., :0] if field.ndim > 2 else field, rollout)
        )  # frees images
    trainer.rollout_state = trainer.start_episodes()

    steps = jax.tree.map(lambda *parts: np.concatenate(parts), *rollouts)
    value, next_value = np.concatenate(values, axis=1)
    if value_map := fit_value_map(steps, value, next_value, settings.gamma):
        state = convert_reward_units(state, trainer.run_spec.method, value_map, settings.gamma)
        trainer.learner_state = trainer.learner.attach_replay(state, replay)
