"""Builds the `EnvFactory` of a Gymnasium, PettingZoo or Gymnasium vector environment."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium

from manyways.adapters.aec_protocol import is_aec_env
from manyways.adapters.context_setters import ContextSetter, make_attribute_setter
from manyways.adapters.features import FeatureReader
from manyways.adapters.from_gymnasium import GymnasiumAdapter
from manyways.adapters.from_gymnasium_vector import GymnasiumVectorAdapter
from manyways.adapters.from_pettingzoo import PettingZooAdapter
from manyways.adapters.from_pettingzoo_aec import PettingZooAecAdapter
from manyways.adapters.ignored_keys import list_text_keys
from manyways.adapters.single_env_runner import find_runner, set_runner_context
from manyways.adapters.single_instance import SharedInstance, find_single_instance_reason
from manyways.adapters.subprocess_vector_env import make_host_vector_env
from manyways.adapters.sync_vector_env import PythonEnvSource, SyncHostVectorEnv, close_env
from manyways.adapters.wrapper_layers import list_normalizing_wrappers
from manyways.builders.user_code import UserCallables
from manyways.config.schema import Config
from manyways.core.env import Range
from manyways.core.env_factory import EnvFactory
from manyways.core.errors import InputError, wrap_env_errors


def build_python_factory(
    instance: Any,
    make_env: Callable[[], Any],
    config: Config,
    user_code: UserCallables,
    feature_reader: FeatureReader,
    num_cores: int,
) -> EnvFactory:
    """Probe and close `instance`. `make_env` creates more instances, which may be spread over `num_cores`."""
    adapter_class = _get_adapter_class(instance, config.env)
    contexts = _resolve_contexts(instance, config)
    # With these settings no second instance is tried, because its constructor might block instead of raising.
    requests_one_instance = config.workers == 1 and 1 in (config.ppo.envs, config.sac.envs)
    with ExitStack() as stack:
        stack.callback(_close_probed_instance, instance)
        with wrap_env_errors(config.env, "its contexts"):
            setters = {name: user_code.setters.get(name) or _make_default_setter(instance, name) for name in contexts}
        source = PythonEnvSource(config.env, make_env, feature_reader, setters, config.ignore_keys)
        spec, step_seconds, declared_space = adapter_class.probe(source, instance)
        spec = replace(spec, contexts=contexts)
        if spec.turn_based:  # the adapter observes the waiting agents too when the limit is reached
            spec = replace(spec, max_steps=config.max_steps)
        errors = _list_normalizer_errors(config, list_normalizing_wrappers(instance))
        probed_envs = adapter_class(source, spec, [instance])
        reason = None if requests_one_instance else find_single_instance_reason(probed_envs, step_seconds)

    open_in_process = partial(adapter_class.open, source, spec)
    open_envs = partial(
        make_host_vector_env,
        config.env,
        open_in_process,
        workers=config.workers,
        num_cores=num_cores,
        step_seconds=step_seconds,
        timeout_seconds=config.worker_timeout_seconds,
    )
    warnings = _list_text_key_warnings(config, declared_space)
    if reason:
        warnings += (f"{config.env} {reason}. The run uses one instance, which is slower.",)
    factory = EnvFactory(spec, open_envs, step_seconds=step_seconds, training_errors=errors, training_warnings=warnings)
    if not reason and not requests_one_instance:
        return replace(factory, open_in_process=open_in_process)
    return replace(
        factory,
        open=SharedInstance(open_in_process).open,
        fixed_num_envs=1,
        fixed_num_envs_reason=reason or "is limited to one instance by envs=1 and workers=1",
    )


def build_vector_factory(env: gymnasium.vector.VectorEnv, config: Config, feature_reader: FeatureReader) -> EnvFactory:
    if config.context or config.randomize:
        raise InputError(
            f"{config.env} is a vector environment, which resets its instances before a context can be set. To use "
            "context or randomize, pass a function that creates a single environment."
        )
    adapter = GymnasiumVectorAdapter(config.env, env, feature_reader, config.ignore_keys)
    time_limit = adapter.spec.max_steps
    errors = list_time_limit_errors(config, time_limit)
    if config.max_steps not in (None, time_limit) and not adapter.has_separate_instances:
        errors = (
            f"max_steps={config.max_steps} cannot be applied to {config.env}, which cannot reset one instance at a "
            f"time. Create it with that limit, as in make_vec(..., max_episode_steps={config.max_steps}).",
        )
    return EnvFactory(
        adapter.spec,
        lambda num_envs: adapter,
        fixed_num_envs=adapter.num_envs,
        fixed_num_envs_reason=f"is a vector environment with {adapter.num_envs} instances",
        training_errors=errors + _list_normalizer_errors(config, adapter.list_normalizing_wrappers()),
        training_warnings=_list_text_key_warnings(config, env.single_observation_space),
    )


def list_time_limit_errors(config: Config, fixed_limit: int | None) -> tuple[str, ...]:
    """Return an error if `config.max_steps` exceeds a limit that the environment applies itself."""
    if not (config.max_steps and fixed_limit and config.max_steps > fixed_limit):
        return ()
    return (
        f"max_steps={config.max_steps} has no effect, because {config.env} ends its episodes within {fixed_limit} "
        "steps itself. Create it with the higher limit.",
    )


def _resolve_contexts(instance: object, config: Config) -> dict[str, Range]:
    """Return the contexts that the collector samples and sets."""
    contexts = {name: Range(*bounds) for name, bounds in (config.context | config.randomize).items()}
    runner = find_runner(instance)
    if runner is None or not config.keep_env_features:
        return contexts
    # A compiled environment among Python opponents keeps its declared contexts, as it keeps its features.
    return contexts | dict(runner.task.ranges)


def _make_default_setter(instance: object, name: str) -> ContextSetter:
    runner = find_runner(instance)
    if runner is not None and name in runner.task.ranges:
        return partial(set_runner_context, name)
    return make_attribute_setter(instance, name)


def _list_normalizer_errors(config: Config, wrapper_names: Sequence[str]) -> tuple[str, ...]:
    if not wrapper_names:
        return ()
    return (
        f"{config.env} is wrapped in {' and '.join(wrapper_names)}. Those running statistics are not saved with the "
        "family, so it would fail on raw observations, and its returns would not be comparable. Remove the wrapping, "
        "since manyways normalizes observations and returns itself, or freeze it with update_running_mean = False.",
    )


def _list_text_key_warnings(config: Config, space: gymnasium.Space) -> tuple[str, ...]:
    return tuple(
        f"The policy does not observe the text in observation[{key!r}]. If the task depends on it, encode it as "
        f"numbers; otherwise set ignore_keys={key} to silence this warning."
        for key in list_text_keys(space, config.ignore_keys)
    )


def _close_probed_instance(instance: Any) -> None:
    with suppress(Exception):  # closing the second instance may have closed a simulator that the two share
        close_env(instance)


def _get_adapter_class(env: object, name: str) -> type[SyncHostVectorEnv]:
    if isinstance(env, gymnasium.Env):
        return GymnasiumAdapter
    if is_aec_env(env):
        return PettingZooAecAdapter
    if hasattr(env, "possible_agents"):
        return PettingZooAdapter
    if hasattr(env, "action_space") and hasattr(env, "step"):
        raise InputError(
            f"{name} returns a {type(env).__name__}, which is not a subclass of gymnasium.Env. Code for the old Gym "
            "API needs porting to Gymnasium's, or one of Shimmy's compatibility wrappers."
        )
    raise InputError(
        f"{name} must return a Gymnasium, PettingZoo, gymnax, JaxMARL, pgx or Brax environment, or a "
        f"manyways.Env; got {type(env).__name__}."
    )
