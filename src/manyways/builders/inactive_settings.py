"""Finds the settings that have no effect in a run, so that a user who sets one is told."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from manyways.builders.registry import is_built_in
from manyways.builders.self_play import describe_pool_obstacle
from manyways.builders.user_code import UserCallables
from manyways.config.defaults import resolve_defaults
from manyways.config.schema import METHOD_TABLES, Config
from manyways.core.config_base import deep_merge, flatten_keys
from manyways.core.errors import InputError
from manyways.core.latents import LatentSpace
from manyways.core.method import Method
from manyways.core.task import Task
from manyways.learners.registry import LEARNERS

_METHOD_CAUSES = ("method", "features", "members")
_LEARNER_CAUSES = ("learner", "env", *_METHOD_CAUSES)


class InactiveSetting(NamedTuple):
    key: str  # dotted; the name of a table stands for all its keys
    reason: str
    causes: tuple[str, ...]  # the top-level keys whose values made it inactive

    def find_keys(self, values: Mapping[str, Any]) -> list[str]:
        """Return the dotted keys of config-shaped `values` that this covers."""
        return [key for key in flatten_keys(values) if key == self.key or key.startswith(f"{self.key}.")]

    def describe(self, key: str) -> str:
        return f"The setting {key} has no effect: {self.reason}."


def list_inactive_settings(
    config: Config, user_code: UserCallables, task: Task, method: Method
) -> list[InactiveSetting]:
    latents = method.latents(config.members or 0, config.network.latent_size, config.quality is not None)
    return [
        *_iterate_unused_tables(config),
        *_iterate_latent_settings(config, latents),
        *_iterate_method_settings(config, latents),
        *_iterate_env_settings(config, user_code, task),
        *_iterate_self_play_settings(config, task),
        *_iterate_cloning_settings(config, user_code, task),
        *_iterate_output_settings(config, latents),
    ]


def check_settings_take_effect(
    config: Config,
    user_code: UserCallables,
    task: Task,
    method: Method,
    file_values: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> None:
    """Raise InputError if a key of `file_values` or of `overrides` has no effect.

    A file's key is exempt if an override made it inactive, as `--method` does to the file's method table. A config
    that a run stored has a `format` and lists every key, so its inactive keys give only a warning, and only if they
    differ from their defaults.
    """
    actual_values = flatten_keys(config.model_dump())
    default_config = Config.parse(deep_merge(resolve_defaults(config, task, method), {"env": config.env}))
    default_values = flatten_keys(default_config.model_dump())
    for setting in list_inactive_settings(config, user_code, task, method):
        is_file_exempt = any(cause in overrides for cause in setting.causes)
        for values in [overrides] if is_file_exempt else [overrides, file_values]:
            for key in setting.find_keys(values):
                if "format" not in values:
                    raise InputError(setting.describe(key))
                if actual_values.get(key) != default_values.get(key):
                    warnings.warn(setting.describe(key), stacklevel=2)


def _iterate_unused_tables(config: Config) -> Iterator[InactiveSetting]:
    for table in (*METHOD_TABLES, "method_args"):
        if table != config.method_table:
            reason = f"the method is {config.method}. Set `method`, or remove the setting"
            yield InactiveSetting(table, reason, _METHOD_CAUSES)
    for table in LEARNERS:
        if table != config.learner:
            reason = f"the learner is {config.learner}. Set learner={table}, or use the `{config.learner}` table"
            yield InactiveSetting(table, reason, _LEARNER_CAUSES)


def _iterate_latent_settings(config: Config, latents: LatentSpace) -> Iterator[InactiveSetting]:
    if latents.is_finite:
        reason = "a finite family has one latent dimension for each member. Set `members`"
        yield InactiveSetting("network.latent_size", reason, _METHOD_CAUSES)
    elif config.method == "preference" and config.preference.named_axes:
        reason = "each named feature has one axis. Change `features`, or set preference.named_axes=0"
        yield InactiveSetting("network.latent_size", reason, _METHOD_CAUSES)
    elif latents.size != config.network.latent_size:
        yield InactiveSetting("network.latent_size", f"{config.method} chooses its own latent size", _METHOD_CAUSES)
    if config.members and not (latents.is_finite and latents.size == config.members):
        yield InactiveSetting("members", f"{config.method} chooses its own latents", _METHOD_CAUSES)
    if config.network.member_heads and config.network.kind == "modulated":
        yield InactiveSetting("network.member_heads", "network.kind is modulated", ("network",))
    if config.network.kind != "modulated":
        yield InactiveSetting("ppo.modulation_decay", "network.kind is not modulated", ("network", *_METHOD_CAUSES))
    if config.network.recurrent:
        yield InactiveSetting("ppo.sharing", "a recurrent policy trains on whole sequences", ("network",))


def _iterate_method_settings(config: Config, latents: LatentSpace) -> Iterator[InactiveSetting]:
    has_floor = config.quality is not None
    no_floor_reason = "quality=0 disables the floor that it maintains"
    if config.method == "adap":
        if config.adap.axes or not has_floor:
            reason = "adap.axes=true replaces that term. Set adap.axes=false" if config.adap.axes else no_floor_reason
            for name in ("steering", "rescue", "spread"):
                yield InactiveSetting(f"adap.{name}", reason, ("quality", "adap"))
        if latents.is_finite:
            yield InactiveSetting("adap.sampled_latents", "all members of a finite family are used", ("members",))
    if config.method == "duplex":
        if not config.duplex.gate:
            reason = "duplex.gate is false" if has_floor else no_floor_reason
            for name in ("gate_sharpness", "rescue"):
                yield InactiveSetting(f"duplex.{name}", reason, ("quality", "duplex"))
        elif not has_floor:
            reason = "with duplex.gate=true, members would still be held at a quality of 0.5. Set duplex.gate=false"
            yield InactiveSetting("quality", reason, ())
        if config.learner != "sac":
            for name in ("successor_entropy", "average_twins"):
                yield InactiveSetting(f"duplex.{name}", "only SAC uses it", _LEARNER_CAUSES)
    if config.method == "domino":
        if not has_floor:
            yield InactiveSetting("quality", "domino cannot train without a floor. Set a quality above 0", ())
        if not config.domino.attraction:
            yield InactiveSetting("domino.distance", "domino.attraction is 0", ("domino",))


def _iterate_env_settings(config: Config, user_code: UserCallables, task: Task) -> Iterator[InactiveSetting]:
    if config.workers and task.env_factory.is_jittable:
        yield InactiveSetting("workers", f"{config.env} is a JAX environment, which runs in one process", ("env",))
    if config.features or task.spec.features:
        yield InactiveSetting("observation_magnitudes", "the features are not the observation", ("env", "features"))
    if config.rewards != "auto" and task.spec.agents == 1:
        yield InactiveSetting("rewards", "the family controls only one agent", ("env", "agents"))
    if config.critic_observes_randomized and not task.critic_contexts:
        yield InactiveSetting("critic_observes_randomized", "no context in `randomize` varies", ("env", "randomize"))
    if config.network.categorical_images and not task.obs.images:
        yield InactiveSetting("network.categorical_images", "the observation has no image", ("env",))
    if config.others is not None and not task.num_opponents:
        yield InactiveSetting("others", f"agents={config.agents!r} matches every agent", ("env", "agents"))
    if user_code.env is not None and not callable(user_code.env):
        yield InactiveSetting("env_args", "`env` is an object that is already constructed. Pass its class", ("env",))
    has_own_contexts = task.env_factory.is_jittable or (is_built_in(config.env) and config.agents is None)
    for name in config.setters:
        if name not in config.context | config.randomize:
            yield InactiveSetting(f"setters.{name}", f"{name!r} is in neither `context` nor `randomize`", ())
        elif has_own_contexts:
            for table in ("setters", "context", "randomize"):  # a range may end with its setter
                yield InactiveSetting(
                    f"{table}.{name}", f"{config.env} sets its own contexts, with no setter", ("env",)
                )


def _iterate_self_play_settings(config: Config, task: Task) -> Iterator[InactiveSetting]:
    causes = ("env", "agents", "rewards")
    if reason := describe_pool_obstacle(config, task):
        yield InactiveSetting("self_play.fraction", reason, causes)
        if config.self_play.pool:
            yield InactiveSetting("self_play.pool", reason, causes)
    elif not config.self_play.pool:
        yield InactiveSetting("self_play.fraction", "self_play.pool is 0", (*causes, "self_play"))
    if config.teams and (config.workers or 0) > 1:
        yield InactiveSetting("workers", "teams train in one process, which holds their changing weights", ())


def _iterate_cloning_settings(config: Config, user_code: UserCallables, task: Task) -> Iterator[InactiveSetting]:
    if config.teacher is None:
        yield InactiveSetting("cloning", "the run has no teacher", ("teacher",))
    elif user_code.teacher is None:
        yield InactiveSetting("cloning.steps", "a demonstrations file labels no new steps", ("teacher",))
    if not task.actions.choices:
        yield InactiveSetting("cloning.smoothing", "there are no discrete actions", ("env",))
    if not task.actions.continuous:
        yield InactiveSetting("cloning.std", "there are no continuous actions", ("env",))


def _iterate_output_settings(config: Config, latents: LatentSpace) -> Iterator[InactiveSetting]:
    if latents.is_finite and 0 < config.offer < latents.size:
        reason = f"selection considers all {latents.size} members of a finite family. Use `members`, or `select -n`"
        yield InactiveSetting("offer", reason, _METHOD_CAUSES)
    if config.identification_episodes and not config.offer:
        yield InactiveSetting("identification_episodes", "offer=0 skips selection", ("offer",))
    if config.clips and not config.report:
        yield InactiveSetting("clips", "report is false", ("report",))
