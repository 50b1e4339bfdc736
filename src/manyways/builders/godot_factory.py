"""Builds the `EnvFactory` of a Godot game."""

import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from manyways.adapters.features import FeatureReader
from manyways.adapters.godot.connection import GameConnection
from manyways.adapters.godot.settings import GodotSettings
from manyways.adapters.godot.vector_env import GodotVectorEnv
from manyways.builders.user_code import UserCallables
from manyways.config.schema import Config
from manyways.core.env_factory import EnvFactory
from manyways.core.errors import InputError, wrap_env_errors
from manyways.core.literals import decode_literals

_SEED_MODULUS = 2**31


def parse_godot_settings(config: Config, user_code: UserCallables) -> GodotSettings:
    """A stored run is not trusted, so the only program that can be started is the one that the caller has named."""
    settings = GodotSettings.parse(decode_literals(config.env_args), "environment argument")
    if not settings.executable:
        return settings
    if not user_code.executable:
        raise InputError(
            "This run names a game executable, which a stored run never starts by itself. If you trust it, add: "
            f"--env-arg {shlex.quote(f'executable={settings.executable}')}"
        )
    return settings.model_copy(update={"executable": user_code.executable})


def has_same_game_dynamics(env_args: Mapping[str, Any], stored_env_args: Mapping[str, Any]) -> bool:
    """The other arguments only say how to reach the game, so they may change when a run resumes."""
    return env_args.get("action_repeat") == stored_env_args.get("action_repeat")


def build_godot_factory(settings: GodotSettings, config: Config, feature_reader: FeatureReader) -> EnvFactory:
    """Connect to the game. The connection serves every caller of `open`, until `close_games_on_exit` closes it."""
    _check_supported_settings(config)
    with ExitStack() as stack:
        with wrap_env_errors(config.env, "connecting"):
            connection = GameConnection(settings, config.seed % _SEED_MODULUS, config.worker_timeout_seconds)
        stack.callback(connection.close)
        envs = GodotVectorEnv(config.env, connection, feature_reader, config.ignore_keys)
        stack.pop_all()
    warnings: tuple[str, ...] = ()
    if len(envs.game.policy_names) > 1:
        warnings = (f"The game names the policies {envs.game.policy_names}, but one family controls all its agents.",)
    return EnvFactory(
        envs.spec,
        lambda num_envs: envs,
        fixed_num_envs=envs.num_envs,
        step_seconds=envs.step_seconds,
        fixed_num_envs_reason=f"is a game with {envs.num_envs} agents",
        training_warnings=warnings,
        describe_missing_info_key=feature_reader.describe_missing_info_key,
    )


def _check_supported_settings(config: Config) -> None:
    if config.context or config.randomize:
        raise InputError(
            f"{config.env} supports neither context nor randomize, because the protocol cannot set a value in the "
            "game. Vary it in the game, and add it to the observation if the policy should see it."
        )
    if config.agents is not None:
        raise InputError(
            f"{config.env} does not support agents={config.agents!r}. Give the other agents another control mode in "
            "the game."
        )
    if config.workers not in (None, 1):
        raise InputError(
            f"workers={config.workers} has no effect: {config.env} is one process. Add agents to its scene."
        )
