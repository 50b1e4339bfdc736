"""The `eval` and `tournament` subcommands."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import manyways
from manyways.cli import options
from manyways.cli.console import print_json, redirect_stdout_to_stderr
from manyways.cli.evaluation_output import print_comparison, print_evaluation, print_tournament
from manyways.cli.parsing import parse_context_grid


@options.add_env_options
def evaluate_runs(
    overrides: options.EnvOverrides,
    runs: options.Runs,
    episodes: Annotated[
        int | None, Option(help="Episodes for each latent [default: 32 on a JAX environment, otherwise 12].")
    ] = None,
    latents: Annotated[int, Option(help="The number of latents to sample from a sphere.")] = 16,
    deterministic: Annotated[bool, Option("--deterministic", help="Take the most probable action.")] = False,
    context: Annotated[
        list[str] | None, Option(metavar="NAME=A,B,...", help="Evaluate at each combination of these values.")
    ] = None,
    floor: options.Floor = None,
    identification_episodes: Annotated[
        int | None, Option(help="The number of episodes within which members must be told apart.")
    ] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Measure returns, quality and diversity on held-out episodes. Several runs are compared."""
    grid = [point or None for point in parse_context_grid(context)]
    with redirect_stdout_to_stderr():
        evaluations = manyways.compare(
            runs,
            episodes=episodes,
            latents=latents,
            deterministic=deterministic,
            floor=floor,
            identification_episodes=identification_episodes,
            seed=seed,
            grid=grid,
            **overrides,
        )
    results = list(zip([run for run in runs for _ in grid], evaluations, strict=True))
    if json:
        documents = [{"run": run} | evaluation.as_json() for run, evaluation in results]
        print_json(documents[0] if len(documents) == 1 else {"evaluations": documents})
    elif len(results) == 1:
        print_evaluation(*results[0])
    else:
        print_comparison(results)


@options.add_env_options
def run_tournament(
    overrides: options.EnvOverrides,
    runs: options.Runs,
    games: Annotated[int, Option(help="Games for each pairing, after both families have selected a latent.")] = 1000,
    latents: Annotated[int, Option(help="The number of candidate latents for each family.")] = 32,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Run a round-robin tournament between families in a two-agent environment."""
    with redirect_stdout_to_stderr():
        result = manyways.tournament(runs, games=games, latents=latents, seed=seed, **overrides)
    if json:
        print_json({"runs": runs} | asdict(result))
    else:
        print_tournament(runs, result)
