"""The subcommands that train many runs: `sweep` and `reproduce`."""

from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

import manyways
from manyways.cli import options
from manyways.cli.console import EXIT_RUN_FAILED, print_json, redirect_stdout_to_stderr
from manyways.cli.sweep_output import print_sweep_summary

_DEFAULT_SEEDS = (0, 1, 2)


def run_sweep(
    file: Annotated[str, Argument(metavar="FILE.toml", help="A config with seeds, a grid and variants.")],
    out: Annotated[str | None, Option(metavar="DIR", help="The output directory [default: runs/FILE].")] = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    json: options.Json = False,
) -> None:
    """Train many runs over seeds and settings. Repeat the command to resume."""
    with redirect_stdout_to_stderr():
        groups = manyways.sweep(file, out=out, workers=workers, ray=ray)
    if json:
        print_json({"groups": [asdict(group) for group in groups]})
    else:
        print_sweep_summary(groups)
    if any(group.failures for group in groups):
        raise typer.Exit(EXIT_RUN_FAILED)


def reproduce_experiments(
    names: Annotated[
        list[str] | None, Argument(metavar="[EXPERIMENT]...", help="See `manyways list` [default: all].")
    ] = None,
    out: Annotated[str, Option(metavar="DIR", help="The output directory for runs.")] = "runs/reproduce",
    results: Annotated[
        str | None, Option(metavar="DIR", help="The output directory for results [default: --out].")
    ] = None,
    seeds: Annotated[list[int] | None, Option("--seed", help="May be repeated [default: 0, 1 and 2].")] = None,
    workers: options.Workers = None,
    ray: options.Ray = None,
    json: options.Json = False,
) -> None:
    """Run the built-in experiments and test the papers' claims. Repeat the command to resume."""
    with redirect_stdout_to_stderr():
        results_by_name = manyways.reproduce(
            names, out=out, results=results, seeds=seeds or _DEFAULT_SEEDS, workers=workers, ray=ray
        )
    if json:
        print_json({name: result.as_json() for name, result in results_by_name.items()})
    else:
        print("\n".join(result.as_markdown() for result in results_by_name.values()))
