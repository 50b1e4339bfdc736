"""Measure what a pool of snapshots costs, and what two teams learn on mpe2's simple_tag.

    python benchmarks/self_play.py pool-rate [ENV ...] [--env-arg KEY=VALUE] [--seed 0] [--rounds 5]
    python benchmarks/self_play.py teams OUTPUT_DIRECTORY [--seeds 0 1 2] [--steps 1M] [--episodes 500]

`pool-rate` alternates between a trainer with a pool and one without, so that both see the same load on the machine.
`teams` evaluates each team, its snapshot from a quarter of the run and a random team against the same final opponents.
It resumes the runs that OUTPUT_DIRECTORY already holds.
"""

import argparse
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.builders.teams import read_teams
from manyways.cli.parsing import parse_assignments
from manyways.evaluation.statistics import compute_ci_half_width
from manyways.evaluation.verdict import build_verdict
from manyways.experiments.experiment import make_evaluator
from manyways.numerics.jax_config import use_jax_settings
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Trainer

TAG_ENV = "mpe2.simple_tag_v4:parallel_env"
TEAMS = {"predators": "adversary_*", "prey": "agent_*"}
EARLY_PROGRESS = 0.25
EVALUATION_SEED = (1000,)
MIN_MEMBERS = 4
MAX_POOL_COST = 0.25
WARMUP_ITERATIONS = 2
ROUND_SECONDS = 1.0


def measure_round_rate(executor: ThreadedExecutor) -> float:
    """Return the trained steps a second."""
    counters = executor.trainer.counters
    initial_steps = counters.steps
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < ROUND_SECONDS:
        executor.run_iteration(0.5)
    executor.synchronize()
    return (counters.steps - initial_steps) / (time.perf_counter() - start_time)


@use_jax_settings()
def report_pool_rate(env: str, env_args: dict[str, object], seed: int, rounds: int) -> None:
    overrides: dict[str, object] = {"seed": seed, **({"env_args": env_args} if env_args else {})}
    with ExitStack() as stack:
        executors = []
        for pool_overrides in ({}, {"self_play": {"pool": 0}}):
            trainer = stack.enter_context(closing(Trainer(build_run_spec(env, overrides | pool_overrides))))
            executor = stack.enter_context(ThreadedExecutor(trainer))
            start_time = time.process_time()
            for _ in range(WARMUP_ITERATIONS):
                executor.run_iteration(0)
            pool_size = trainer.run_spec.config.self_play.pool
            print(
                f"{env}, pool={pool_size}: compiled in {time.process_time() - start_time:.0f} CPU seconds", flush=True
            )
            executors.append(executor)
        rates = np.array([[measure_round_rate(executor) for executor in executors] for _ in range(rounds)])
    pool_rate, plain_rate = np.median(rates, axis=0)
    costs = 1 - rates[:, 0] / rates[:, 1]
    print(
        f"{env}: {pool_rate:,.0f} steps/s with a pool, {plain_rate:,.0f} without. The median cost is "
        f"{np.median(costs):.0%} (rounds: {costs.min():.0%} to {costs.max():.0%}); the limit is {MAX_POOL_COST:.0%}."
    )


@use_jax_settings()
def report_teams(directory: Path, seed: int, steps: str | None, episodes: int) -> None:
    def get_early_path(team: str | None) -> Path:
        return directory / f"{team}-quarter.safetensors"

    def save_early_family(update: manyways.TrainingUpdate) -> None:
        if update.metrics["progress"] >= EARLY_PROGRESS and not get_early_path(update.team).exists():
            update.family.save(get_early_path(update.team))

    if read_teams(directory):
        families = manyways.resume_teams(directory, env=TAG_ENV, steps=steps, callback=save_early_family)
    else:
        families = manyways.train_teams(
            TAG_ENV, TEAMS, steps=steps, seed=seed, out=directory, callback=save_early_family
        )
    for team, family in families.items():
        early_family = manyways.load(get_early_path(team))
        with make_evaluator(family, early_family) as evaluator:
            groups = {
                "final": evaluator.assign_policy(0, family.anchor[None]),
                "quarter": evaluator.assign_policy(1, family.anchor[None]),
                "random": evaluator.assign_random_policy(),
            }
            results = evaluator.evaluate_groups(groups, episodes, EVALUATION_SEED)
        returns = {name: result.returns[0] for name, result in results.items()}
        print(f"seed {seed}, {team}: the anchor's return is {returns['final'].mean():.1f}")
        print(f"  the snapshot has {early_family.summary['steps']:,} of {family.summary['steps']:,} steps")
        for name in ("quarter", "random"):
            gain = returns["final"] - returns[name]
            print(f"  gain over {name}: {gain.mean():.1f} ± {compute_ci_half_width(gain):.1f}")
        print(f"  {build_verdict(family).distinct_count} distinct members; {MIN_MEMBERS} are required", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    rate_parser = commands.add_parser("pool-rate")
    rate_parser.add_argument("envs", nargs="*", default=["soccer"])
    rate_parser.add_argument("--env-arg", action="append")
    rate_parser.add_argument("--seed", type=int, default=0)
    rate_parser.add_argument("--rounds", type=int, default=5)
    teams_parser = commands.add_parser("teams")
    teams_parser.add_argument("output_directory", type=Path)
    teams_parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    teams_parser.add_argument("--steps")
    teams_parser.add_argument("--episodes", type=int, default=500)
    arguments = parser.parse_args()
    if arguments.command == "pool-rate":
        for env in arguments.envs:
            report_pool_rate(env, parse_assignments(arguments.env_arg), arguments.seed, arguments.rounds)
    else:
        for seed in arguments.seeds:
            report_teams(arguments.output_directory / f"seed-{seed}", seed, arguments.steps, arguments.episodes)


if __name__ == "__main__":
    main()
