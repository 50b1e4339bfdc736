"""The keyword arguments that change the environment in which a family runs."""

import shlex
from collections.abc import Callable, Mapping, Sequence

from pydantic import ConfigDict, SkipValidation, with_config
from typing_extensions import TypedDict  # pydantic rejects typing.TypedDict before Python 3.12

from manyways.api.loading import PathLike
from manyways.builders.run_spec import build_evaluation_task
from manyways.core.config_base import deep_merge, unflatten_keys
from manyways.core.env import Env
from manyways.core.task import Task
from manyways.policy.family import Family

# The builders and the config schema validate these.
EnvSource = SkipValidation[PathLike | Env | Callable[..., object]]
FeatureSource = SkipValidation[str | Sequence[int | str] | Callable[..., object]]
OpponentSource = SkipValidation[PathLike | Family | Callable[..., object]]
ContextRanges = Mapping[str, object]  # each value is a number, (low, high) or (low, high, setter)


@with_config(ConfigDict(extra="forbid", arbitrary_types_allowed=True))
class EnvOverrides(TypedDict, total=False):
    """Changes to the environment of a trained family. An omitted or None key keeps its value from training."""

    env: EnvSource | None
    env_args: Mapping[str, object] | None
    features: FeatureSource | None
    context: ContextRanges | None
    randomize: ContextRanges | None
    agents: str | None
    others: OpponentSource | None
    others_skill: float | None


def collect_overrides(settings: Mapping[str, object] | None = None, /, **arguments: object) -> dict[str, object]:
    """Merge dotted `settings` with the `arguments` that are not None, into the nested form of a config."""
    explicit_arguments = {name: value for name, value in arguments.items() if value is not None}
    return deep_merge(unflatten_keys(settings or {}), explicit_arguments)


def build_task_with_overrides(family: Family, overrides: EnvOverrides, subcommand: str) -> Task:
    """Build the task that `family` was trained on, with `overrides` applied. Error messages suggest `subcommand`."""
    command = f"manyways {subcommand} {shlex.quote(family.source_path or 'RUN')}"
    return build_evaluation_task(family, collect_overrides(**overrides), command)
