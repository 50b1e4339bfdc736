"""Constructs the environment that a config names, and probes it to build its `EnvFactory`.

Only this module and `python_env_factory` distinguish the kinds of environment.
"""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from manyways.adapters.env_construction import make_instance
from manyways.adapters.features import FeatureReader, InfoKeySelector
from manyways.adapters.from_brax import BraxAdapter, is_brax_env
from manyways.adapters.from_gymnax import GymnaxAdapter, is_gymnax_env
from manyways.adapters.from_jaxmarl import JaxMarlAdapter, is_jaxmarl_env
from manyways.adapters.from_pgx import PgxAdapter, is_pgx_env
from manyways.adapters.godot.settings import GodotSettings
from manyways.adapters.ignored_keys import remove_ignored_keys
from manyways.adapters.jax_shape_validation import validate_jax_shapes
from manyways.adapters.jax_to_host import JaxToHostAdapter
from manyways.adapters.third_party_base import ThirdPartyJaxEnv
from manyways.adapters.wrappers.features import FeatureWrapper, HostFeatureWrapper
from manyways.builders.features import list_info_keys
from manyways.builders.godot_factory import build_godot_factory, parse_godot_settings
from manyways.builders.python_env_factory import build_python_factory, build_vector_factory, list_time_limit_errors
from manyways.builders.registry import is_built_in, list_built_in_envs, make_built_in_env
from manyways.builders.user_code import UserCallables
from manyways.config.code_references import is_code_reference
from manyways.config.recipes import load_recipes
from manyways.config.schema import GODOT_ENV_NAME, Config
from manyways.core.env import Env, HostVectorEnv
from manyways.core.env_factory import EnvFactory
from manyways.core.errors import InputError, make_unknown_name_error, wrap_env_errors
from manyways.core.literals import decode_literals
from manyways.numerics.devices import get_usable_cores
from manyways.numerics.jax_config import disable_x64


class ConstructedEnv(NamedTuple):
    instance: Any
    make_env: Callable[[], Any] | None = None  # creates more instances; None for a native environment
    imports_jax: bool = False  # whether a worker process would have to import JAX to step it

    @property
    def jax_env(self) -> Env | None:
        return self.instance if isinstance(self.instance, Env) else None


def construct_env(config: Config, user_code: UserCallables) -> ConstructedEnv:
    """Construct one instance of a built-in, a Gymnasium id or the user's own environment."""
    disable_x64()  # the user's file may have enabled it on import
    if config.env == GODOT_ENV_NAME:
        return ConstructedEnv(parse_godot_settings(config, user_code))
    if user_code.env is None and is_built_in(config.env):
        return ConstructedEnv(make_built_in_env(config.env, decode_literals(config.env_args)))
    make_env = _get_env_constructor(config, user_code)
    with wrap_env_errors(config.env, "its constructor"):
        instance = make_env()
        disable_x64()
        if is_pgx_env(instance):  # it has no `info`, so it takes features and opponents as a native environment does
            return ConstructedEnv(PgxAdapter(instance))
    if isinstance(instance, Env):
        validate_jax_shapes(config.env, instance)
    return ConstructedEnv(instance, make_env)


def build_env_factory(env: ConstructedEnv, config: Config, user_code: UserCallables) -> EnvFactory:
    if isinstance(env.instance, GodotSettings):
        return build_godot_factory(env.instance, config, _make_feature_reader(config, user_code))
    if env.jax_env is not None:
        features = user_code.features
        return _build_jax_factory(FeatureWrapper(env.jax_env, features) if features else env.jax_env, config)
    if env.make_env is None:
        return _build_simulator_factory(env.instance, config, user_code)
    feature_reader = _make_feature_reader(config, user_code)
    if isinstance(env.instance, gymnasium.vector.VectorEnv):
        factory = build_vector_factory(env.instance, config, feature_reader)
    elif jax_env := _adapt_third_party_jax_env(env.instance, config, feature_reader):
        errors = list_time_limit_errors(config, jax_env.spec.max_steps) if jax_env.has_fixed_time_limit else ()
        factory = replace(_build_jax_factory(jax_env, config), training_errors=errors)
    else:
        # Importing JAX in each worker would cost more time than the workers save.
        num_cores = 1 if env.imports_jax else len(get_usable_cores())
        factory = build_python_factory(env.instance, env.make_env, config, user_code, feature_reader, num_cores)
    return replace(factory, describe_missing_info_key=feature_reader.describe_missing_info_key)


def _get_env_constructor(config: Config, user_code: UserCallables) -> Callable[[], Any]:
    if callable(user_code.env):
        return partial(make_instance, user_code.env, config.env_args, config.max_steps)
    if user_code.env is not None:
        return lambda: user_code.env
    # Gymnasium imports the module of "module:Name-v0". Any other id is resolved here, to its registry entry, because
    # a worker process may not have it registered.
    entry = config.env if is_code_reference(config.env) else _find_gymnasium_entry(config.env)
    # Gymnasium's checker adds a call to every step, and the adapters validate what training depends on.
    make_env = partial(gymnasium.make, entry, disable_env_checker=True)
    return partial(make_instance, make_env, config.env_args, config.max_steps)


def _find_gymnasium_entry(env_id: str) -> gymnasium.envs.registration.EnvSpec:
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.DeprecatedEnv as error:
        raise InputError(str(error)) from error
    except gymnasium.error.Error:
        raise _make_unknown_env_error(env_id) from None


def _make_unknown_env_error(env_id: str) -> InputError:
    if versions := [known_id for known_id in gymnasium.registry if known_id.rpartition("-v")[0] == env_id]:
        return InputError(f"Unknown environment {env_id!r}. A Gymnasium id includes its version: {versions[-1]}.")
    error = make_unknown_name_error(
        "environment", env_id, [*list_built_in_envs(), *load_recipes(), GODOT_ENV_NAME, *gymnasium.registry]
    )
    if not re.search(r"-v\d+$", env_id):
        return error
    return InputError(f"{error} If another package registers it, name that package too: PACKAGE:{env_id}.")


def _make_feature_reader(config: Config, user_code: UserCallables) -> FeatureReader:
    if user_code.features:
        return FeatureReader(user_code.features)
    info_keys = list_info_keys(config)
    return FeatureReader(InfoKeySelector(info_keys) if info_keys else None)


def _build_jax_factory(env: Env, config: Config) -> EnvFactory:
    spec = replace(env.spec, observation_space=remove_ignored_keys(env.spec.observation_space, config.ignore_keys))
    return EnvFactory(spec, partial(JaxToHostAdapter, env, spec), jax_env=env)


def _build_simulator_factory(settings: Any, config: Config, user_code: UserCallables) -> EnvFactory:
    """Build the factory of a built-in that steps its instances on native threads."""
    num_threads = config.workers or max(len(get_usable_cores()) // 2, 1)  # the learner uses the other half

    def open_envs(num_envs: int) -> HostVectorEnv:
        envs = settings.open(num_envs, num_threads)
        return HostFeatureWrapper(envs, user_code.features) if user_code.features else envs

    with closing(open_envs(1)) as probe_env:
        remove_ignored_keys(probe_env.spec.observation_space, config.ignore_keys)  # rejects any key: it is a Box
        return EnvFactory(probe_env.spec, open_envs)


def _adapt_third_party_jax_env(
    instance: object, config: Config, feature_reader: FeatureReader
) -> ThirdPartyJaxEnv | None:
    # `gymnax.make` returns (env, params).
    env, params = instance if isinstance(instance, tuple) and len(instance) == 2 else (instance, None)
    with wrap_env_errors(config.env, "a test step"):
        if is_gymnax_env(env):
            return GymnaxAdapter(env, params, feature_reader, config.max_steps)
        if is_jaxmarl_env(env):
            return JaxMarlAdapter(env, feature_reader)
        # A user's Gymnasium environment may have an `action_size` too.
        if is_brax_env(env) and not isinstance(env, gymnasium.Env):
            return BraxAdapter(env, feature_reader)
    return None
