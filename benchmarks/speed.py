"""Time each subcommand and its Python call, each method on each learner, and updates against plain matmuls.

    python benchmarks/speed.py [SECTION]... [--peers .venv-peers/bin/python]

Cold is with an empty compilation cache, and warm is the same command again.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import manyways
from manyways.builders.run_spec import build_run_spec
from manyways.config.schema import METHODS
from manyways.core.config_base import unflatten_keys
from manyways.numerics.jax_config import use_jax_settings
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Trainer

Table = Iterator[list[object]]  # the header row, then the data rows

WARMUP_UPDATES = 3
WIDTH = 256
MATMUL_ROWS = 4096
MATMUL_CHAIN_LENGTH = 50
# The cost of a pass through a layer, in forward passes.
FORWARD_COST = 1
INPUT_GRADIENT_COST = 2
TRAINING_COST = 3


class Command(NamedTuple):
    arguments: str  # "{}" stands for `size`, and "NEW" for a new run directory
    size: int  # 0 if the command has no size
    python_call: Callable[[], object] | None


def time_call(call: Callable[[], object]) -> float:
    return timeit.timeit(call, number=1)


def list_commands(env: str, steps: int, directory: str) -> list[Command]:
    run = f"{directory}/0"
    onnx_path = f"{directory}/a.onnx"
    train_call = partial(manyways.train, env, steps=steps, progress=False)
    train = Command(f"train {env} --out NEW --steps {{}}", steps, train_call)
    if env == "soccer":
        return [
            train,
            Command(f"tournament {run} {run} --games {{}}", 1000, partial(manyways.tournament, [run, run])),
            Command("list", 0, manyways.catalogue),
            Command("--help", 0, None),
        ]
    return [
        train,
        Command(f"eval {run} --episodes {{}}", 12, partial(manyways.evaluate, run, episodes=12)),
        Command(f"adapt {run} --budget {{}}", 30, partial(manyways.adapt, run)),
        Command(f"select {run} -n {{}}", 3, partial(manyways.select, run, 3)),
        Command(f"report {run}", 0, partial(manyways.report, run)),
        Command(f"export {run} --out {onnx_path}", 0, partial(manyways.export, run, onnx_path)),
        Command(f"check {env}", 0, partial(manyways.check, env)),
    ]


def time_command(arguments: str, cache_directory: str, run_directories: Iterator[str], size: int) -> float:
    argv = [next(run_directories) if argument == "NEW" else argument for argument in arguments.format(size).split()]
    environment = os.environ | {"XDG_CACHE_HOME": cache_directory}
    command = [sys.executable, "-m", "manyways", *argv]
    return time_call(lambda: subprocess.run(command, env=environment, capture_output=True, check=True))


def measure_commands() -> Table:
    yield ["Environment", "Command", "Cold, s", "Warm, s", "Ten times larger, s", "From Python, warm, s"]
    for env, steps in (("cartpole", 100_000), ("CartPole-v1", 30_000), ("soccer", 300_000)):
        with tempfile.TemporaryDirectory() as directory:
            run_directories = (f"{directory}/{index}" for index in itertools.count())
            for arguments, size, python_call in list_commands(env, steps, directory):
                time_with_size = partial(time_command, arguments, directory, run_directories)
                cold_seconds = time_with_size(size)
                warm_seconds = time_with_size(size)
                large_seconds = time_with_size(10 * size) if size else None
                python_seconds = min(time_call(python_call) for _ in range(2)) if python_call else None
                yield [env, arguments.split()[0], cold_seconds, warm_seconds, large_seconds, python_seconds]


def measure_methods() -> Table:
    yield ["Learner", "Environment", *METHODS]
    for learner, env in itertools.product(("ppo", "sac"), ("point", "Pendulum-v1")):
        settings = {"learner": learner, "sac.warmup": 512}
        rates = [measure_training_rate(env, settings | {"method": name}, seconds=2) for name in METHODS]
        yield [learner, f"{env}, steps/s", *rates]


def measure_recipes() -> Table:
    yield ["Recipe", "Steps/s"]
    for name in ("paper/niche", "farmworld/niche", "soccer", "racing", "walker2d"):
        yield [name, measure_training_rate(name, {}, seconds=5)]


def measure_training_rate(env: str, settings: dict[str, object], seconds: float) -> str:
    with open_warm_trainer(env, settings) as trainer, ThreadedExecutor(trainer) as executor:
        executor.run_iteration(0)
        start_steps = trainer.counters.steps
        start_time = time.perf_counter()
        while (elapsed := time.perf_counter() - start_time) < seconds:
            executor.run_iteration(0)
        return f"{(trainer.counters.steps - start_steps) / elapsed:,.0f}"


@contextmanager
def open_warm_trainer(env: str, settings: dict[str, object]) -> Iterator[Trainer]:
    """Yield a trainer that has compiled its functions and made WARMUP_UPDATES updates."""
    with closing(Trainer(build_run_spec(env, unflatten_keys(settings)))) as trainer:
        update_count = 0
        with ThreadedExecutor(trainer) as executor:
            while update_count < WARMUP_UPDATES:
                update_count += "value_loss" in executor.run_iteration(0)
        yield trainer


def measure_matmul_flops() -> float:
    weights = jnp.ones((WIDTH, WIDTH)) / WIDTH
    inputs = jnp.ones((MATMUL_ROWS, WIDTH))
    chain = jax.jit(lambda rows: jax.lax.fori_loop(0, MATMUL_CHAIN_LENGTH, lambda _, rows: rows @ weights, rows))
    seconds = min(time_call(lambda: chain(inputs).block_until_ready()) for _ in range(8))
    return MATMUL_CHAIN_LENGTH * 2 * MATMUL_ROWS * WIDTH**2 / seconds


def count_iteration_flops(trainer: Trainer) -> float:
    """Count only the matmuls of the WIDTH x WIDTH layer of each network."""
    config = trainer.run_spec.config
    if config.learner == "ppo":
        # The actor and the critic each run once, and are then trained in every epoch.
        passes = config.ppo.envs * config.ppo.rollout * 2 * (FORWARD_COST + TRAINING_COST * config.ppo.epochs)
    else:
        critic_cost = 3 * FORWARD_COST + 2 * TRAINING_COST  # targets need the actor and both target critics
        actor_cost = TRAINING_COST + 2 * INPUT_GRADIENT_COST
        passes = config.sac.updates * config.sac.batch * (critic_cost + actor_cost / config.sac.actor_every)
    return passes * 2 * WIDTH**2


def mark_replay_buffer_full(trainer: Trainer) -> None:
    """Make SAC sample from the entire buffer, as it does late in a run."""
    buffer = trainer.learner_state.replay
    buffer = buffer._replace(num_rows_written=buffer.num_rows_written + len(buffer.transitions.valid))
    trainer.learner_state = trainer.learner_state._replace(replay=buffer)


def measure_updates() -> Table:
    matmul_flops = measure_matmul_flops()
    yield ["Learner", "Replay size", "Iteration, ms", "GFLOP/s", f"Fraction of {matmul_flops / 1e9:.0f} GFLOP/s"]
    common_settings = {"method": "plain", "quality": 0, "network.width": WIDTH, "network.kind": "concatenation"}
    for learner, replay_size in (("ppo", 0), ("sac", 10_000), ("sac", 1_000_000)):
        settings = common_settings | {"learner": learner, "sac.replay": replay_size or 1, "sac.warmup": 512}
        with open_warm_trainer("point", settings) as trainer:
            if learner == "sac":
                mark_replay_buffer_full(trainer)
            with ThreadedExecutor(trainer) as executor:
                seconds = np.median([time_call(partial(executor.run_iteration, 0)) for _ in range(30)])
            flops = count_iteration_flops(trainer) / seconds
        yield [learner, replay_size and f"{replay_size:,}", 1000 * seconds, flops / 1e9, f"{flops / matmul_flops:.0%}"]


def time_first_update() -> tuple[int, float]:
    """Return the steps in the first update of `train cartpole`, and the seconds from launch until it is logged."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.time()
        arguments = f"-m manyways train cartpole --steps 1 --set offer=0 --set report=false --out {directory}"
        subprocess.run([sys.executable, *arguments.split()], capture_output=True, check=True)
        log_path = Path(directory, "metrics.jsonl")
        return json.loads(log_path.read_text())["steps"], log_path.stat().st_mtime - start_time


def measure_first_step() -> Table:
    yield ["A repeated `train cartpole`", "Seconds"]
    time_first_update()  # fills the compilation cache
    steps, seconds = time_first_update()
    yield [f"until the update on its first {steps:,} steps", seconds]


SECTIONS = {
    "commands": measure_commands,
    "first_step": measure_first_step,
    "methods": measure_methods,
    "recipes": measure_recipes,
    "updates": measure_updates,
}


def print_table(table: Table) -> None:
    for index, row in enumerate(table):
        cells = [f"{cell:.1f}" if isinstance(cell, float) else str(cell or "") for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")
    print()


@use_jax_settings()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--peers", help="the Python of an environment that has peers/requirements.txt")
    arguments = parser.parse_args()
    for name in arguments.sections:
        print_table(SECTIONS[name]())
    if arguments.peers:
        compare_script = Path(__file__).parent / "peers/compare.py"
        subprocess.run([sys.executable, compare_script, "--peers", arguments.peers], check=True)


if __name__ == "__main__":
    main()
