"""The `target` subcommand."""

from typing import Annotated

from typer import Argument, Option

import manyways
from manyways.cli import options
from manyways.cli.console import print_json, print_line, print_table, redirect_stdout_to_stderr
from manyways.cli.members import find_unused_name
from manyways.core.errors import InputError
from manyways.core.formatting import format_number

_DEFAULT_NAME = "requested"


@options.add_env_options
def store_target_member(
    overrides: options.EnvOverrides,
    run: options.Run,
    assignments: Annotated[
        list[str], Argument(metavar="FEATURE=VALUE...", help="Mean features, in the environment's units.")
    ],
    name: Annotated[str | None, Option(help=f"The name of the new member [default: {_DEFAULT_NAME}].")] = None,
    episodes: Annotated[int | None, Option(help="Held-out episodes on which the member is measured.")] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Store the member that has the given mean features and meets the quality floor. Other features are free."""
    targets = parse_targets(assignments)
    with redirect_stdout_to_stderr(), manyways.edit_run(run) as family:
        if name is None:
            name = find_unused_name(_DEFAULT_NAME, family.members)
        member = manyways.target(family, targets, name=name, episodes=episodes, seed=seed, **overrides)
    if json:
        print_json({"name": name, "targets": targets, "feature_ranges": family.feature_ranges} | member.as_json())
        return
    ranges = family.feature_ranges
    rows = [
        [feature, f"{target:g}", f"{member.features[feature]:.4g}", "{:g} to {:g}".format(*ranges[feature])]
        for feature, target in targets.items()
    ]
    print_table(["Feature", "Target", "Measured", "Range"], rows)
    print_line(
        f"Stored as the member {name!r}: return {format_number(member.mean_return, member.margin)} and quality "
        f"{format_number(member.quality, member.quality_margin)} on {member.episodes} held-out episodes."
    )


def parse_targets(assignments: list[str]) -> dict[str, float]:
    targets: dict[str, float] = {}
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.rpartition("="))
        try:
            value = float(text)
        except ValueError:
            value = None
        if not name or value is None:
            raise InputError(f"Expected FEATURE=NUMBER, such as speed=25.5; got {assignment!r}.")
        if name in targets:
            raise InputError(f"The feature {name!r} has two targets: {targets[name]:g} and {value:g}.")
        targets[name] = value
    return targets
