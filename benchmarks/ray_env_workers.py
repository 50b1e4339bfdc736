"""Environment workers on a local Ray cluster, with an environment that sleeps 20 ms in each step.

python benchmarks/ray_env_workers.py

It compares the training rate of 16 workers with that of one, and their weights with those of local workers. Then it
kills a worker midway through a run.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import jax
import numpy as np
import psutil

import manyways

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from local_cluster import start_local_cluster

WORKER_COUNT = 16
STEP_SECONDS = 0.02
STEPS = 6144
ONE_WORKER_STEPS = 768


class SleepingCartPole(gymnasium.Wrapper):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: int) -> tuple:
        time.sleep(STEP_SECONDS)
        return self.env.step(action)


def train_family(
    workers: int, steps: int, address: str | None, on_update: Callable[[], None] = lambda: None
) -> tuple[manyways.Family, float]:
    """Return the family, and its steps per second after the first two iterations, which compile."""
    rows = []

    def record_row(row: dict) -> None:
        rows.append((row["steps"], time.perf_counter()))
        on_update()

    settings = {"workers": workers, "offer": 0}
    family = manyways.train(SleepingCartPole, steps=steps, settings=settings, ray=address, progress=record_row)
    step_count, seconds = np.subtract(rows[-1], rows[1])
    return family, step_count / seconds


def make_worker_killer(killed_pids: list[int]) -> Callable[[], None]:
    def kill_one_worker() -> None:
        for process in psutil.Process().children(recursive=True):
            if not killed_pids and process.name().startswith("ray::RemoteEnv"):
                killed_pids.append(process.pid)
                os.kill(process.pid, signal.SIGKILL)

    return kill_one_worker


def main() -> None:
    local_family, local_rate = train_family(WORKER_COUNT, STEPS, None)
    print(f"{WORKER_COUNT} local workers: {local_rate:.0f} steps/s", flush=True)
    with start_local_cluster(num_cpus=2) as address:
        _, single_rate = train_family(1, ONE_WORKER_STEPS, address)
        family, rate = train_family(WORKER_COUNT, STEPS, address)
        print(
            f"On Ray: {single_rate:.1f} steps/s on one worker, {rate:.0f} on {WORKER_COUNT}: {rate / single_rate:.1f}x"
        )
        is_equal = all(jax.tree.leaves(jax.tree.map(np.array_equal, family.policy, local_family.policy)))
        print(f"The weights equal those of local workers: {is_equal}", flush=True)
        killed_pids: list[int] = []
        family, _ = train_family(WORKER_COUNT, STEPS // 2, address, make_worker_killer(killed_pids))
        print(f"With {len(killed_pids)} worker killed, the run finished {family.summary['steps']:,} steps")


if __name__ == "__main__":
    main()
