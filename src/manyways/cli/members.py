"""The subcommands that edit a run's members: `select`, `name`, `remove` and `adapt`."""

import itertools
from collections.abc import Container
from typing import Annotated, Any

from typer import Argument, Option

import manyways
from manyways.cli import options
from manyways.cli.console import print_json, print_line, redirect_stdout_to_stderr
from manyways.cli.member_output import print_adaptation, print_family_json, print_selection

_DEFAULT_ADAPTED_NAME = "adapted"


@options.add_env_options
def select_members(
    overrides: options.EnvOverrides,
    run: options.Run,
    max_count: Annotated[int, Option("-n", help="The maximum number of members.")] = 6,
    highest: Annotated[
        list[str] | None, Option(metavar="FEATURE", help="Include the latent that maximizes this feature.")
    ] = None,
    lowest: Annotated[
        list[str] | None, Option(metavar="FEATURE", help="Include the latent that minimizes this feature.")
    ] = None,
    floor: options.Floor = None,
    episodes: Annotated[int | None, Option(help="The total number of episodes that selection may run.")] = None,
    identification_episodes: Annotated[
        int | None, Option(help="The number of episodes within which members must be told apart.")
    ] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Select the most distinct members that meet the quality floor. Members that you named are retained."""
    from manyways.storage.run_directory import RunDirectory

    with redirect_stdout_to_stderr():
        with manyways.edit_run(run) as family:
            manyways.select(
                family,
                max_count,
                floor=floor,
                highest=highest or (),
                lowest=lowest or (),
                episodes=episodes,
                identification_episodes=identification_episodes,
                seed=seed,
                progress=True,
                **overrides,
            )
        # `edit_run` only renders stored data, and the new members have no episodes or clips in it yet.
        directory = RunDirectory.from_family(family)
        if directory and directory.report.exists():
            manyways.report(family, **overrides)
    if json:
        print_family_json(family)
    else:
        print_selection(family)


def rename_member(
    run: options.Run,
    member: Annotated[str, Argument(metavar="MEMBER")],
    new_name: Annotated[str, Argument(metavar="NEW_NAME")],
    json: options.Json = False,
) -> None:
    """Rename a member. Later selections retain it."""
    with manyways.edit_run(run) as family:
        family.rename(member, new_name)
    if json:
        print_json({"members": list(family.members)})
    else:
        print_line(f"Renamed {member} to {new_name}.")


def remove_members(
    run: options.Run,
    names: Annotated[list[str], Argument(metavar="MEMBER...")],
    json: options.Json = False,
) -> None:
    """Remove members. The weights are unchanged, and each member's latent is printed so that it can be added again."""
    with manyways.edit_run(run) as family:
        latents = {name: family.remove(name).latent.tolist() for name in dict.fromkeys(names)}
    if json:
        print_json({"members": list(family.members), "removed": latents})
        return
    for name, latent in latents.items():
        print_line(f"Removed {name}, whose latent was {latent}.")


@options.add_env_options
def adapt_family(
    overrides: options.EnvOverrides,
    run: options.Run,
    budget: Annotated[int, Option(metavar="EPISODES", help="The total number of search episodes.")] = 30,
    name: Annotated[str | None, Option(help="The name of the new member [default: adapted].")] = None,
    strategy: Annotated[
        str, Option(help="gaussian-process, or evolution for ADAP's Algorithm 2.")
    ] = "gaussian-process",
    members_only: Annotated[bool, Option("--members-only", help="Search only the existing members.")] = False,
    trial_episodes: Annotated[int, Option(help="Episodes averaged in each trial.")] = 1,
    episodes: Annotated[int, Option(help="Held-out episodes on which the best latent is evaluated.")] = 32,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Search for the best latent in a changed environment, without retraining, and store it as a member."""
    search_arguments: dict[str, Any] = {
        "budget": budget,
        "strategy": strategy,
        "among": "members" if members_only else None,
        "trial_episodes": trial_episodes,
        "episodes": episodes,
        "seed": seed,
    }
    with redirect_stdout_to_stderr(), manyways.edit_run(run) as family:
        if name is None:
            name = find_unused_name(_DEFAULT_ADAPTED_NAME, family.members)
        result = manyways.adapt(family, name=name, **search_arguments, **overrides)
    if json:
        print_json({"name": name} | result.as_json())
    else:
        print_adaptation(name, result)


def find_unused_name(base_name: str, used_names: Container[str]) -> str:
    numbered_names = (f"{base_name}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([base_name], numbered_names) if name not in used_names)
