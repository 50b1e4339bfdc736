"""Creating built-in environments, adding fixed opponents, and checking an environment before training."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import gymnasium

from manyways.adapters.from_pettingzoo import wrap_with_opponents
from manyways.adapters.to_gymnasium import to_standard_api
from manyways.api.env_overrides import ContextRanges, EnvSource, OpponentSource, collect_overrides
from manyways.api.members import LatentSource
from manyways.api.process_settings import use_process_settings
from manyways.builders.registry import is_built_in, list_built_in_envs
from manyways.builders.run_spec import build_run_spec
from manyways.builders.task import build_built_in_task, load_opponents
from manyways.builders.user_code import get_import_path
from manyways.core.errors import InputError, make_unknown_name_error
from manyways.pipeline.env_check import CheckResult, check_env

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv  # an optional dependency


def make(
    name: str, *, render_mode: str | None = None, context: ContextRanges | None = None, **env_args: object
) -> "gymnasium.Env | ParallelEnv":
    """Create a built-in as a Gymnasium environment or, if it has several agents, a PettingZoo parallel one.

    `info` contains the features and, under "context", the episode's contexts in the form that `family.act` takes.
    """
    if not is_built_in(name):
        raise make_unknown_name_error("built-in environment", name, list_built_in_envs())
    return to_standard_api(build_built_in_task(name, env_args, context or {}), render_mode)


def fill_seats(
    env: "ParallelEnv | AECEnv",
    agents: str,
    others: OpponentSource,
    members: Sequence[LatentSource] = (),
    *,
    skill: float = 1.0,
) -> "ParallelEnv | AECEnv":
    """Wrap a PettingZoo parallel or turn-based (AEC) environment so that a fixed policy controls some of its agents.

    The result has the same API as `env`.

    Args:
        agents: Comma-separated glob patterns of the agents that the caller still controls.
        others: The policy of the other agents: a family or its path, "random", or a function of the observation,
            which may also take `agent` and `info`.
        members: If `others` is a family, the members from which each agent episode samples its latent. By default
            latents are sampled from the whole latent space.
        skill: If `others` is a calibrated family, the quality at which it plays.
    """
    return wrap_with_opponents(lambda: env, agents, load_opponents(others, skill), tuple(members))


@use_process_settings()
def check(env: EnvSource, *, settings: Mapping[str, object] | None = None, **options: object) -> CheckResult:
    """Run random-policy episodes, and report errors, throughput and the estimated duration of `train`.

    `options` are arguments of `train`. Invalid input is reported in `CheckResult.faults` instead of being raised.
    """
    try:
        return check_env(build_run_spec(env, collect_overrides(settings, **options)))
    except InputError as error:
        return CheckResult(env if isinstance(env, str) else get_import_path(env), faults=[str(error)])
