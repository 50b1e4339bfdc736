"""The `calibrate` subcommand."""

from typing import Annotated

from typer import Option

import manyways
from manyways.cli import options
from manyways.cli.console import print_json, print_line, print_table, redirect_stdout_to_stderr


@options.add_env_options
def calibrate_family(
    overrides: options.EnvOverrides,
    run: options.Run,
    episodes: Annotated[
        int | None, Option(help="Episodes for each latent [default: enough for a margin of about 0.035].")
    ] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Measure and store each member's skill levels, which `skill=`, --others-skill and export --skill need."""
    with redirect_stdout_to_stderr(), manyways.edit_run(run) as family:
        calibration = manyways.calibrate_skill(family, episodes=episodes, seed=seed, progress=True, **overrides)
    summary = calibration.as_json({name: member.latent for name, member in family.members.items()})
    if json:
        print_json(summary)
        return
    rows = [
        [name, f"{result['lowest_quality']:.2f}", f"{result['highest_quality']:.2f}", f"± {result['margin']:.3f}"]
        for name, result in summary["members"].items()
    ]
    print_table(["Member", "Lowest quality", "Highest quality", "Margin of a skill level"], rows)
    print_line(
        f"Stored the skill levels of {summary['latent_count']} latents, from {summary['episodes']:,} episodes each. "
        "Use them with family.act(obs, member, skill=0.5)."
    )
