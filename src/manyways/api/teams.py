"""Training and resuming a run with several teams."""

from collections.abc import Mapping
from pathlib import Path

from manyways.api.env_overrides import ContextRanges, EnvSource, FeatureSource, collect_overrides
from manyways.api.loading import PathLike, enable_notebook_display
from manyways.api.process_settings import use_process_settings
from manyways.api.training import MethodSource, RunDirectoryFactory
from manyways.builders.run_spec import build_run_spec, load_run_spec
from manyways.builders.teams import TeamOpponents, read_teams, validate_teams
from manyways.core.errors import InputError
from manyways.pipeline.teams import run_team_jobs
from manyways.pipeline.training import Callback, Progress, TrainingJob
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory

_KEYS_UNSUPPORTED_WITH_TEAMS = ("teams", "agents", "others", "others_skill", "start_from")


@use_process_settings()
def train_teams(
    env: EnvSource,
    teams: Mapping[str, str],
    *,
    method: MethodSource | None = None,
    steps: int | float | str | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    out: PathLike | RunDirectoryFactory | None = None,
    quality: float | None = None,
    env_args: Mapping[str, object] | None = None,
    features: FeatureSource | None = None,
    context: ContextRanges | None = None,
    randomize: ContextRanges | None = None,
    history: int | None = None,
    settings: Mapping[str, object] | None = None,
    progress: Progress = True,
    callback: Callback | None = None,
) -> dict[str, Family]:
    """Train one family for each team, against each other, and return the families by team name.

    The other arguments are those of `train`, and apply to every team.

    Args:
        teams: Each team's name and the pattern of its agents, such as {"predators": "adversary_*", "prey": "agent_*"}.
            Every agent must be in exactly one team. Different teams may have different spaces.
        steps: The agent steps of each team.
        minutes: The time limit of all teams together.
        out: The directory in which each team gets a run directory with its name.
        callback: Receives the updates of all teams, which `TrainingUpdate.team` tells apart. `stop` ends them all.
    """
    teams = validate_teams(teams)
    overrides = collect_overrides(
        settings,
        method=method,
        steps=steps,
        minutes=minutes,
        seed=seed,
        quality=quality,
        env_args=env_args,
        features=features,
        context=context,
        randomize=randomize,
        history=history,
    )
    for key in _KEYS_UNSUPPORTED_WITH_TEAMS:
        if key in overrides:
            raise InputError(f"The setting {key} cannot be combined with teams, which decide who controls each agent.")
    opponents = TeamOpponents(teams)
    run_specs = {
        name: build_run_spec(env, overrides | {"teams": teams, "agents": pattern, "others": opponents})
        for name, pattern in teams.items()
    }
    config = next(iter(run_specs.values())).config
    directory = out(config.env, config.method).path if callable(out) else None if out is None else Path(out)
    if directory and (directory.is_file() or RunDirectory(directory).contains_run or read_teams(directory)):
        raise InputError(
            f"{directory} already contains a run, or is a file. Choose another directory, or continue that run with "
            "`manyways train --resume`."
        )
    jobs = {
        name: TrainingJob(spec, RunDirectory(directory / name) if directory else None)
        for name, spec in run_specs.items()
    }
    return _run_jobs(jobs, opponents, progress, callback)


@use_process_settings()
def resume_teams(
    run: PathLike,
    *,
    steps: int | float | str | None = None,
    minutes: float | None = None,
    env: EnvSource | None = None,
    env_args: Mapping[str, object] | None = None,
    method: MethodSource | None = None,
    features: FeatureSource | None = None,
    context: ContextRanges | None = None,
    randomize: ContextRanges | None = None,
    settings: Mapping[str, object] | None = None,
    progress: Progress = True,
    callback: Callback | None = None,
) -> dict[str, Family]:
    """Continue all teams of the directory `run` from their checkpoints. The other arguments are those of `resume`."""
    teams = read_teams(Path(run))
    if not teams:
        raise InputError(f"{run} holds no run with teams. Expected the directory that `train_teams` had as `out`.")
    overrides = collect_overrides(
        settings,
        steps=steps,
        minutes=minutes,
        env=env,
        env_args=env_args,
        method=method,
        features=features,
        context=context,
        randomize=randomize,
    )
    opponents = TeamOpponents(teams)
    jobs = {}
    for name in teams:
        directory = RunDirectory(Path(run) / name)
        if not directory.config.exists():
            raise InputError(f"The teams of {run} resume together, but {directory.config} is missing.")
        jobs[name] = TrainingJob(load_run_spec(directory, overrides | {"others": opponents}), directory, resume=True)
    return _run_jobs(jobs, opponents, progress, callback)


def _run_jobs(
    jobs: Mapping[str, TrainingJob], opponents: TeamOpponents, progress: Progress, callback: Callback | None
) -> dict[str, Family]:
    families = run_team_jobs(jobs, opponents, progress, callback)
    return {name: enable_notebook_display(family) for name, family in families.items()}
