"""The `train`, `check` and `list` subcommands."""

import inspect
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import manyways
from manyways.cli import options
from manyways.cli.console import EXIT_INVALID_INPUT, print_json, print_line, print_table, redirect_stdout_to_stderr
from manyways.cli.member_output import print_family_json
from manyways.cli.parsing import parse_assignments
from manyways.cli.teams import parse_teams, print_teams
from manyways.cli.training_output import print_check_result, print_training_summary
from manyways.core.errors import InputError

if TYPE_CHECKING:
    from manyways.policy.family import Family

_IRREGULAR_FLAGS = {"start_from": "--from", "teams": "--team", "env_args": "--env-arg"}  # by the API's argument


@options.add_env_options
def train_family(
    overrides: options.EnvOverrides,
    target: Annotated[
        str | None,
        Argument(metavar="ENV", help="A built-in, recipe, Gymnasium id, FILE.toml or file.py:callable."),
    ] = None,
    method: Annotated[
        str | None, Option(help="See `manyways list`, or file.py:Class [default: adap; preference with --features].")
    ] = None,
    steps: Annotated[str | None, Option(metavar="N", help="Agent steps, such as 500k or 2M.")] = None,
    minutes: Annotated[float | None, Option(help="The time limit of training.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same family [default: 0].")] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="The run directory [default: a new one in runs/].")] = None,
    quality: Annotated[
        float | None, Option(help="The quality floor, where a random policy is 0 and the anchor is 1 [default: 0.9].")
    ] = None,
    history: Annotated[int | None, Option(metavar="N", help="Stack the last N observations.")] = None,
    team: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATTERN", help="Train a family for each team, such as 'prey=agent_*'. Repeat it."),
    ] = None,
    settings: options.Settings = None,
    start_from: Annotated[str | None, Option("--from", metavar="RUN", help="Warm-start from this run.")] = None,
    teacher: Annotated[
        str | None, Option(metavar="file.py:policy|FILE.npz", help="Imitate this policy or these demonstrations first.")
    ] = None,
    resume: Annotated[str | None, Option(metavar="DIR", help="Continue this run; --steps is the new total.")] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the environment's workers on this Ray cluster.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Train a family and select its members."""
    env_option = overrides.pop("env")
    arguments = {"method": method, "steps": steps, "minutes": minutes, "ray": ray, "teacher": teacher, **overrides}
    arguments |= {"seed": seed, "out": out, "quality": quality, "history": history, "start_from": start_from}
    arguments["teams"] = parse_teams(team) if team else None
    arguments = {name: value for name, value in arguments.items() if value is not None}
    with redirect_stdout_to_stderr():
        if resume:
            result = _resume_run(resume, arguments | {"env": env_option or target}, parse_assignments(settings))
        else:
            result = _start_run(target or env_option, arguments, _collect_settings(settings, env_option))
    if isinstance(result, dict):
        print_teams(result, json)
    elif json:
        print_family_json(result)
    else:
        print_training_summary(result)


def _start_run(env: str | None, arguments: dict[str, Any], settings: dict[str, object]) -> "Family | dict[str, Family]":
    from manyways.storage.run_directory import RunDirectory

    if not env:
        raise InputError("ENV is required, as in: manyways train cartpole. `manyways list` shows the built-ins.")
    arguments = arguments | {"out": arguments.get("out") or RunDirectory.next_available, "settings": settings}
    if "teams" not in arguments:
        return manyways.train(env, **arguments)
    _reject_unknown_arguments(manyways.train_teams, arguments, "--team")
    return manyways.train_teams(env, **arguments)


def _resume_run(run: str, arguments: dict[str, Any], settings: dict[str, object]) -> "Family | dict[str, Family]":
    from manyways.builders.teams import read_teams

    resume = manyways.resume_teams if read_teams(Path(run)) else manyways.resume
    _reject_unknown_arguments(resume, arguments, "--resume, because a resumed run keeps its settings")
    return resume(run, settings=settings, **arguments)


def _reject_unknown_arguments(function: Callable[..., object], arguments: dict[str, Any], conflict: str) -> None:
    """Raise InputError with the flag of the first of `arguments` that `function` does not take."""
    parameters = inspect.signature(function).parameters
    for name in arguments:
        if name not in parameters:
            flag = _IRREGULAR_FLAGS.get(name, f"--{name.replace('_', '-')}")
            raise InputError(f"{flag} cannot be combined with {conflict}.")


@options.add_env_options
def check_env(
    overrides: options.EnvOverrides,
    target: Annotated[str, Argument(metavar="ENV", help="Anything that `train` accepts.")],
    settings: options.Settings = None,
    json: options.Json = False,
) -> None:
    """Run random-policy episodes, report each error with its fix, and estimate the training time."""
    env_option = overrides.pop("env")
    with redirect_stdout_to_stderr():
        result = manyways.check(target, settings=_collect_settings(settings, env_option), **overrides)
    if json:
        print_json(asdict(result))
    else:
        print_check_result(result)
    if result.faults:
        raise typer.Exit(EXIT_INVALID_INPUT)


def list_built_ins(json: options.Json = False) -> None:
    """List the built-in environments, recipes, methods and experiments."""
    registry = manyways.catalogue()
    if json:
        print_json(registry)
        return
    for category, descriptions in registry.items():
        print_table([category.capitalize(), ""], list(descriptions.items()), text_columns=(0, 1))
        print_line()
    print_line(
        "ENV may also be any Gymnasium id, godot for a Godot game, or file.py:callable for your own environment."
    )


def _collect_settings(assignments: list[str] | None, env_option: str | None) -> dict[str, object]:
    """Return the `--set` values, with `--env` as the `env` key so that it overrides a config file's."""
    return parse_assignments(assignments) | ({"env": env_option} if env_option else {})
