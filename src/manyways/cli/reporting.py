"""The `report` subcommand."""

from typing import Annotated

from typer import Option

import manyways
from manyways.cli import options
from manyways.cli.console import print_json, print_line, redirect_stdout_to_stderr


@options.add_env_options
def write_report(
    overrides: options.EnvOverrides,
    runs: options.Runs,
    out: Annotated[
        str | None, Option(metavar="FILE.html", help="[default: report.html, in the run directory for a single run]")
    ] = None,
    clips: Annotated[str | None, Option(metavar="DIR", help="Also write each member as a GIF and an MP4.")] = None,
    json: options.Json = False,
) -> None:
    """Write an HTML page with a clip and the results of each member. Several runs are compared."""
    with redirect_stdout_to_stderr():
        path = manyways.report(runs, out, clips=clips, **overrides)
    if json:
        print_json({"report": path, "clips": clips})
    else:
        print_line(f"Wrote {path}" + (f", and the clips to {clips}" if clips else ""))
