"""The arguments and options that several subcommands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from manyways.cli.parsing import parse_assignments, parse_context_ranges, parse_features

Subcommand = Callable[..., None]
EnvOverrides = dict[str, Any]  # keyword arguments for the Python API

Run = Annotated[str, Argument(metavar="RUN", help="A run directory or a family file.")]
Runs = Annotated[list[str], Argument(metavar="RUN...", help="Run directories or family files.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set any config key.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
Seed = Annotated[int, Option(help="The random seed of the episodes.")]
Floor = Annotated[float | None, Option("--quality", help="The minimum quality of a member [default: as trained].")]
Workers = Annotated[int | None, Option(help="The number of concurrent runs [default: one for each core].")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Ray cluster, such as auto or HOST:6379.")]
Env = Annotated[str | None, Option("--env", metavar="ENV", help="A built-in, a Gymnasium id or file.py:callable.")]
EnvArgs = Annotated[list[str] | None, Option("--env-arg", metavar="KEY=VALUE", help="An argument of the environment.")]
Features = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="What members should differ in: names, indices such as 0,2-5, or file.py:function."),
]
Context = Annotated[
    list[str] | None, Option(metavar="NAME=LOW:HIGH", help="Sampled each episode and observed by the policy.")
]
Randomize = Annotated[
    list[str] | None, Option(metavar="NAME=LOW:HIGH", help="Sampled each episode and hidden from the policy.")
]
Agents = Annotated[str | None, Option(metavar="PATTERN", help="The agents that the family controls, such as 'red_*'.")]
Others = Annotated[str | None, Option(metavar="RUN|file.py:bot", help="The policy of the other agents, or 'random'.")]
OthersSkill = Annotated[
    float | None, Option(metavar="QUALITY", help="The skill of a calibrated --others run, from 0 to 1.")
]


def add_env_options(subcommand: Subcommand) -> Subcommand:
    """Append the environment options to the signature of `subcommand`, and pass their values as `overrides`.

    An option that `subcommand` declares itself takes precedence over the shared one of that name.
    """
    own_parameters = dict(inspect.signature(subcommand).parameters)
    del own_parameters["overrides"]
    shared_parameters = {
        name: parameter
        for name, parameter in inspect.signature(_parse_env_options).parameters.items()
        if name not in own_parameters
    }
    parameters = own_parameters | shared_parameters

    @functools.wraps(subcommand)
    def run_subcommand(**arguments: Any) -> None:
        overrides = _parse_env_options(**{name: arguments.pop(name) for name in shared_parameters})
        subcommand(overrides, **arguments)

    run_subcommand.__dict__["__signature__"] = inspect.Signature(list(parameters.values()))
    run_subcommand.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run_subcommand


def _parse_env_options(
    env: Env = None,
    env_args: EnvArgs = None,
    features: Features = None,
    context: Context = None,
    randomize: Randomize = None,
    agents: Agents = None,
    others: Others = None,
    others_skill: OthersSkill = None,
) -> EnvOverrides:
    from manyways.core.config_base import unflatten_keys  # imports pydantic, which `--help` does not need

    return {
        "env": env,
        "env_args": unflatten_keys(parse_assignments(env_args)) or None,
        "features": parse_features(features),
        "context": parse_context_ranges(context),
        "randomize": parse_context_ranges(randomize),
        "agents": agents,
        "others": others,
        "others_skill": others_skill,
    }
