"""Builds the `Task` of a config: its environment, opponents, contexts, features and time limit."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from manyways.adapters.from_pettingzoo import wrap_with_opponents
from manyways.adapters.to_gymnasium import to_standard_api
from manyways.adapters.wrappers.jax_opponents import JaxOpponentsWrapper
from manyways.builders.env_factory import ConstructedEnv, build_env_factory, construct_env
from manyways.builders.features import resolve_features
from manyways.builders.input_files import locate_input_files
from manyways.builders.reward_structure import infer_reward_structure
from manyways.builders.turn_probe import infer_turn_based_rewards
from manyways.builders.user_code import UserCallables
from manyways.config.schema import Config
from manyways.core.env import DEFAULT_MAX_STEPS, Range
from manyways.core.env_factory import EnvFactory
from manyways.core.errors import InputError, make_unknown_name_error, wrap_env_errors
from manyways.core.opponents import OpponentSampler
from manyways.core.task import Task
from manyways.policy.family import Family


def build_task(config: Config, user_code: UserCallables, visible: tuple[str, ...] | None = None) -> Task:
    """`visible` names the contexts that an existing policy observes. A new policy observes those that vary."""
    if config.others is not None and config.agents is None:
        raise InputError(f"--others {config.others} requires --agents PATTERN, the agents that the family controls.")
    if config.others_skill != 1 and config.others is None:
        raise InputError(f"others_skill={config.others_skill:g} requires --others RUN, a calibrated family.")
    config = locate_input_files(config)
    env = construct_env(config, user_code)
    if config.agents is None:
        return _assemble_task(config, build_env_factory(env, config, user_code), visible)
    factory_config = config
    if env.jax_env is not None and config.keep_env_features and not config.features:
        # With Python opponents, the declared features arrive in `info`, and are read only if they are named.
        factory_config = config.model_copy(update={"features": env.jax_env.spec.features})
    wrapped_env, num_agents = _add_opponents(env, config.agents, factory_config, user_code)
    task = _assemble_task(config, build_env_factory(wrapped_env, factory_config, user_code), visible)
    return replace(task, num_opponents=num_agents - task.spec.agents)


def build_built_in_task(name: str, env_args: Mapping[str, Any], context: Mapping[str, Any] | None) -> Task:
    return build_task(Config.parse({"env": name, "env_args": env_args, "context": context or {}}), UserCallables())


def load_opponents(others: Any, skill: float = 1.0) -> Any:
    """Load the family if `others` is the path of a run, and apply `skill` to it. Return any other value unchanged."""
    is_path = isinstance(others, str | os.PathLike) and others not in ("", "random")
    opponents = Family.load(others) if is_path else others
    if skill == 1:
        return opponents
    if not isinstance(opponents, Family):
        raise InputError(f"A skill of {skill!r} requires `others` to be a trained family; got {others!r:.80}.")
    return opponents.copy_with_default_skill(skill)


def _add_opponents(
    env: ConstructedEnv, agents: str, config: Config, user_code: UserCallables
) -> tuple[ConstructedEnv, int]:
    """Wrap `env` so that fixed policies control the agents that do not match `agents`. Also count all its agents."""
    opponents = load_opponents(user_code.others or config.others or "", config.others_skill)
    is_turn_based_jax_env = env.jax_env is not None and env.jax_env.spec.turn_based
    has_python_features = user_code.features is not None and not is_turn_based_jax_env
    needs_python = callable(opponents) or isinstance(opponents, OpponentSampler) or has_python_features
    if env.jax_env is not None and env.jax_env.spec.agents > 1 and not needs_python:
        wrapper = JaxOpponentsWrapper(env.jax_env, agents, opponents, bool(config.features))
        return ConstructedEnv(wrapper), env.jax_env.spec.agents
    if env.jax_env is not None or env.make_env is None:
        # Python opponents act through the PettingZoo API.
        full_config = config.model_copy(update={"features": ()})
        full_task = _assemble_task(full_config, build_env_factory(env, full_config, UserCallables()), None)
        make_env = partial(to_standard_api, full_task, None)
        env = ConstructedEnv(make_env(), make_env, imports_jax=True)
    assert env.make_env is not None
    with wrap_env_errors(config.env, "its constructor"):
        instance = wrap_with_opponents(lambda: env.instance, agents, opponents)
    make_wrapped_env = partial(wrap_with_opponents, env.make_env, agents, opponents)
    imports_jax = env.imports_jax or isinstance(opponents, Family | OpponentSampler)
    return ConstructedEnv(instance, make_wrapped_env, imports_jax), len(env.instance.possible_agents)


def _assemble_task(config: Config, env_factory: EnvFactory, visible: tuple[str, ...] | None) -> Task:
    spec = env_factory.spec
    overridden_ranges = config.context | config.randomize
    ranges = dict(spec.contexts)
    for name in (*overridden_ranges, *(visible or ())):
        if name not in ranges:
            raise make_unknown_name_error("context", name, ranges)
    for name, (low, high) in overridden_ranges.items():
        ranges[name] = Range(low, high, ranges[name].is_integer)
    varying_contexts = [name for name, bounds in ranges.items() if bounds.low < bounds.high]
    if visible is None:
        visible = tuple(name for name in varying_contexts if name not in config.randomize)
    hidden_contexts = tuple(name for name in varying_contexts if name not in visible)

    max_steps = config.max_steps or spec.max_steps
    rewards = spec.rewards if config.rewards == "auto" else config.rewards
    task = Task(
        name=config.env,
        spec=replace(spec, max_steps=max_steps or DEFAULT_MAX_STEPS, rewards=rewards),
        env_factory=env_factory,
        ranges=ranges,
        visible=visible,
        overridden_contexts=tuple(overridden_ranges),
        uses_default_time_limit=not max_steps,
        critic_contexts=hidden_contexts if config.critic_observes_randomized else (),
        observation_magnitudes=config.observation_magnitudes,
    )
    task = replace(task, selected_features=resolve_features(config, task))
    if rewards != "auto":
        return task
    infer_rewards = infer_turn_based_rewards if spec.turn_based else infer_reward_structure
    return replace(task, spec=replace(task.spec, rewards=infer_rewards(task)))
