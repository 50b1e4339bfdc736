"""Builds a `RunSpec` in three steps: load the config, probe the environment, and resolve the defaults."""

import os
import shlex
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from manyways.builders.categorical_images import has_categorical_images
from manyways.builders.env_defaults import add_env_defaults, fit_time_limit
from manyways.builders.godot_factory import has_same_game_dynamics
from manyways.builders.import_paths import use_user_import_paths
from manyways.builders.inactive_settings import check_settings_take_effect
from manyways.builders.input_files import (
    are_recorded_files,
    forget_overridden_files,
    record_input_files,
    warn_of_changed_files,
)
from manyways.builders.registry import is_built_in
from manyways.builders.self_play import add_self_play_defaults
from manyways.builders.task import build_task
from manyways.builders.teams import add_team_opponents
from manyways.builders.user_code import CODE_KEYS, UserCallables, extract_callables, get_user_callables
from manyways.config.code_references import strip_module
from manyways.config.defaults import apply_default_method, get_run_properties, get_warm_start_defaults, resolve_defaults
from manyways.config.file_references import resolve_file_references
from manyways.config.files import read_run_config, read_toml
from manyways.config.overrides import apply_overrides, expand_recipe, remove_env_specific_settings
from manyways.config.recipes import find_recipe
from manyways.config.schema import GODOT_ENV_NAME, Config
from manyways.core.config_base import deep_merge
from manyways.core.errors import InputError
from manyways.core.method import Method
from manyways.core.task import Task
from manyways.evaluation.evaluator import check_policy_compatibility
from manyways.learners.registry import LEARNERS
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory

_EVALUATION_CODE_KEYS = ("env", "features", "others")
_KEYS_CHANGEABLE_ON_RESUME = {
    *("steps", "minutes", "setters", "workers", "worker_timeout_seconds", "checkpoint_seconds"),
    *("offer", "identification_episodes", "report", "clips", "tensorboard"),
}


@dataclass(frozen=True)
class RunSpec:
    """Everything that a training run needs, validated."""

    config: Config
    user_code: UserCallables
    task: Task
    method: Method
    start_family: Family | None = None  # set for a warm start


@use_user_import_paths()
def build_run_spec(env: object, overrides: Mapping[str, Any]) -> RunSpec:
    """Build the spec of a new or warm-started run. Raise InputError if a setting would have no effect.

    Args:
        env: An environment or its name, a recipe's name, or the path of a TOML config.
        overrides: Config-shaped settings, which may contain Python objects.
    """
    file_values: dict[str, Any] = {"env": env}
    if isinstance(env, os.PathLike) or (isinstance(env, str) and env.lower().endswith(".toml")):
        config_path = Path(str(env))
        file_values = forget_overridden_files(resolve_file_references(read_toml(config_path), config_path), overrides)
    spec = resolve_run_spec(apply_overrides(file_values, overrides))
    check_settings_take_effect(spec.config, spec.user_code, spec.task, spec.method, file_values, overrides)
    return spec


@use_user_import_paths()
def resolve_run_spec(values: Mapping[str, Any]) -> RunSpec:
    """Like `build_run_spec` for config-shaped `values`, but allow settings that have no effect."""
    spec = _build_warm_start_spec(values) if values.get("start_from") else _build_new_spec(values)
    warn_of_changed_files(spec.config)
    return replace(spec, config=record_input_files(spec.config))


@use_user_import_paths()
def load_run_spec(run_directory: RunDirectory, overrides: Mapping[str, Any]) -> RunSpec:
    """Build the spec that resumes a stored run. Its user code is imported only if `overrides` names it again."""
    stored_values = read_run_config(run_directory)
    stored_config = Config.parse(stored_values)
    values, user_code = extract_callables(overrides, UserCallables())
    config = Config.parse(apply_overrides(stored_values, values))
    budget_flags = [part for key in ("steps", "minutes") if key in values for part in (f"--{key}", str(values[key]))]
    command = shlex.join(["manyways", "train", "--resume", str(run_directory.path), *budget_flags])
    _require_user_code(config, user_code, CODE_KEYS, values, command)
    for key in values.keys() - _KEYS_CHANGEABLE_ON_RESUME:
        is_game_argument = key == "env_args" and config.env == GODOT_ENV_NAME
        if is_game_argument and has_same_game_dynamics(config.env_args, stored_config.env_args):
            continue
        stored_value = getattr(stored_config, key)
        # A code reference may change, because the code may have moved.
        if getattr(config, key) != stored_value and not stored_config.get_code_reference(key):
            raise InputError(
                f"A resumed run keeps its settings, and its {key} is {stored_value!r}; got {values[key]!r:.80}."
            )
    warn_of_changed_files(config)
    start_family = Family.load(run_directory.start) if config.start_from else None
    task = build_task(config, user_code, start_family.policy.spec.context_names if start_family else None)
    return _make_validated_spec(config, user_code, task, start_family)


@use_user_import_paths()
def build_evaluation_task(family: Family, overrides: Mapping[str, Any], command: str) -> Task:
    """Build the task that `family` was trained on, with `overrides`. `command` is quoted in error messages."""
    config, user_code = _override_family_config(family, {}, overrides, _EVALUATION_CODE_KEYS, command)
    user_code = add_team_opponents(family, config, user_code)
    warn_of_changed_files(config)
    task = build_task(config, user_code, family.policy.spec.context_names)
    if config.others is not None and config.others != family.config.get("others") and not task.num_opponents:
        raise InputError(f"The setting others has no effect: agents={config.agents!r} matches every agent.")
    return task


def matches_stored_config(family: Family, overrides: Mapping[str, Any]) -> bool:
    """Return whether `overrides` only repeats the family's settings, as it must to name user code again."""
    values, _ = extract_callables(overrides, UserCallables())
    config = Config.parse({"env": family.config["env"]} | values)
    is_repeated = deep_merge(family.config, config.model_dump(mode="json", include=set(values))) == family.config
    return is_repeated and are_recorded_files(family.config, values)


def _build_new_spec(values: Mapping[str, Any]) -> RunSpec:
    values, user_code = extract_callables(expand_recipe(apply_default_method(values)), UserCallables())
    # These defaults are needed to build the task, so `resolve_defaults` cannot supply them.
    task_defaults = {"keep_env_features": values.get("agents") not in (None, ""), "critic_observes_randomized": True}
    config = Config.parse(task_defaults | values)
    if config.network.recurrent:
        config = config.model_copy(update={"learner": "ppo"})  # instead of the method's default learner
    method = _build_method(config, user_code)

    task = fit_time_limit(config, build_task(config, user_code))

    defaults = add_env_defaults(resolve_defaults(config, task, method), config, task) | task_defaults
    defaults["critic_observes_randomized"] = bool(task.critic_contexts)
    if task.spec.agents > 1 and not is_built_in(config.env):
        defaults["rewards"] = task.spec.rewards  # stored, so that later commands need not infer it again
    if config.network.recurrent and has_categorical_images(task):
        defaults = deep_merge(defaults, {"network": {"categorical_images": True}})
    defaults = add_self_play_defaults(defaults, values, task)
    config = Config.parse(deep_merge(defaults, values))
    task = replace(task, observation_magnitudes=config.observation_magnitudes)
    spec = _make_validated_spec(config, user_code, task)
    _check_member_heads(spec)
    return spec


def _check_member_heads(spec: RunSpec) -> None:
    config = spec.config
    latents = spec.method.latents(config.members or 0, config.network.latent_size, config.quality is not None)
    if config.network.member_heads and not latents.is_finite and latents.anchor is not None:
        raise InputError(
            f"network.member_heads=true needs a finite family, but {config.method} has continuous latents, whose "
            "anchor would have no output layer. Set `members`, or network.member_heads=false."
        )


def _build_warm_start_spec(overrides: Mapping[str, Any]) -> RunSpec:
    """Inherit the config of `overrides["start_from"]`. A recipe contributes only its environment."""
    source = overrides["start_from"]
    if not isinstance(source, Family | str | os.PathLike):
        raise InputError(f"start_from must be a family, or the path of one; got {source!r:.80}.")
    if overrides.get("teacher"):
        raise InputError("teacher cannot be combined with start_from, because each sets the initial weights.")
    family = source if isinstance(source, Family) else Family.load(source)
    source_name = str(family.source_path or "a family in memory")
    overrides = {**overrides, "start_from": source_name}
    if recipe := find_recipe(overrides.get("env")):
        overrides = {**overrides, "env": recipe["env"]}
    command = f"manyways train ENV --from {shlex.quote(source_name)}"
    defaults = get_warm_start_defaults(Config.parse(family.config))
    config, user_code = _override_family_config(family, defaults, overrides, CODE_KEYS, command)
    config = config.model_copy(update={"teacher": None})
    if "teams" not in overrides:
        config = config.model_copy(update={"teams": {}})  # a warm start trains one family
    if "format" not in overrides:  # a stored config lists the inherited contexts too
        _check_observed_contexts(config, overrides, family.policy.spec.context_names)
    task = build_task(config, user_code, family.policy.spec.context_names)
    check_policy_compatibility(family.policy, task)
    return _make_validated_spec(config, user_code, task, family)


def _check_observed_contexts(config: Config, overrides: Mapping[str, Any], observed_names: Sequence[str]) -> None:
    """A warm start keeps the policy's inputs, so it can neither add a context to them nor hide one."""
    for name, (low, high) in config.context.items():
        if low < high and name in overrides.get("context", ()) and name not in observed_names:
            raise InputError(
                f"context.{name}: a warm start keeps the policy's inputs, which do not include {name!r}. Use "
                "`randomize` to vary it unobserved, or train a new family."
            )
    for name in overrides.get("randomize", ()):
        if name in observed_names:
            raise InputError(
                f"randomize.{name}: a warm start keeps the policy's inputs, which include {name!r}. Use `context`, or "
                "train a new family."
            )


def _override_family_config(
    family: Family, defaults: Mapping[str, Any], overrides: Mapping[str, Any], code_keys: Sequence[str], command: str
) -> tuple[Config, UserCallables]:
    """Return the family's config with `defaults` and `overrides` applied, and the code that `code_keys` refer to."""
    values, user_code = extract_callables(overrides, get_user_callables(family))
    stored_values = forget_overridden_files(deep_merge(family.config, defaults), values)
    if "env" in values and strip_module(values["env"]) != strip_module(stored_values["env"]):
        stored_values = remove_env_specific_settings(stored_values)
        if "others" not in values:
            user_code = replace(user_code, others=None)
    if "others" in values and values["others"] != stored_values.get("others"):
        stored_values.pop("others_skill", None)
    if values.get("agents") and not stored_values.get("agents"):
        stored_values["keep_env_features"] = True
    config = Config.parse(apply_overrides(stored_values, values))
    _require_user_code(config, user_code, code_keys, values, command)
    return config, user_code


def _require_user_code(
    config: Config, user_code: UserCallables, code_keys: Sequence[str], passed_keys: Container[str], command: str
) -> None:
    """Raise if `config` refers to code that the user has not passed, because a stored run is not trusted."""
    missing_keys = [key for key in code_keys if key not in passed_keys and getattr(user_code, key) is None]
    if config.get_code_flags(missing_keys, loaded_setters=user_code.setters, include_executable=False):
        raise InputError(
            "This run uses your own code, which a stored run never imports by itself. If you trust it, run: "
            f"{command} {shlex.join(config.get_code_flags(code_keys))}"
        )


def _build_method(config: Config, user_code: UserCallables) -> Method:
    if user_code.method is None:
        return config.get_built_in_method()
    if not (isinstance(user_code.method, type) and issubclass(user_code.method, Method)):
        raise InputError(f"{config.method} is not a subclass of manyways.Method.")
    return user_code.method.parse(config.method_args, "method argument")


def _make_validated_spec(
    config: Config, user_code: UserCallables, task: Task, start_family: Family | None = None
) -> RunSpec:
    method = _build_method(config, user_code)
    try:
        method.validate_run(get_run_properties(config, task))
    except InputError as error:
        raise InputError(f"method={config.method}: {error}") from error
    task.obs.remove_critic_only_keys(config.critic_only_keys)  # rejects unknown keys before a run directory exists
    LEARNERS[config.learner].check_compatibility(config.learner_settings, task, config.devices)
    if config.devices > 1 and config.devices > jax.local_device_count():
        raise InputError(
            f"devices is {config.devices}, but JAX finds {jax.local_device_count()} of kind {jax.default_backend()}."
        )
    return RunSpec(config, user_code, task, method, start_family)
