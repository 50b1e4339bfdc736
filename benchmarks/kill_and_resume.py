"""Kill training at random times, resume it each time, and compare the result with an uninterrupted run's.

python benchmarks/kill_and_resume.py [KILLS_FOR_EACH_LEARNER]
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import manyways

# A checkpoint at every iteration, so that many kills occur during a save.
COMMON_SETTINGS = {"checkpoint_seconds": 0, "offer": 0, "report": False, "method": "duplex"}
STARTUP_KILL_PROBABILITY = 0.2
RUNS = {
    "ppo": COMMON_SETTINGS | {"steps": 600_000},
    "sac": COMMON_SETTINGS | {"steps": 40_000, "learner": "sac", "network.width": 32, "sac.replay": 20_000},
}


def kill_and_resume(name: str, directory: Path, kill_count: int, rng: random.Random) -> None:
    uninterrupted = manyways.train("point", out=directory / "uninterrupted", settings=RUNS[name], progress=False)
    run_directory = directory / "killed"
    checkpoint = run_directory / "checkpoint.safetensors"
    command = [sys.executable, "-m", "manyways", "train"]
    effective_kills = 0
    partial_file_count = 0

    def get_checkpoint_mtime() -> int:
        return checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0

    for _ in range(kill_count):
        if (run_directory / "config.toml").exists():
            arguments = ["--resume", run_directory]
        else:
            arguments = [directory / "uninterrupted/config.toml", "--out", run_directory]
        previous_mtime = get_checkpoint_mtime()
        is_during_startup = rng.random() < STARTUP_KILL_PROBABILITY
        with subprocess.Popen([*command, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            # Most kills wait for a new checkpoint; the rest occur during startup and restore.
            while not is_during_startup and get_checkpoint_mtime() == previous_mtime and process.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 3 if is_during_startup else 0.25))
            process.kill()
            if process.wait() > 0:
                sys.exit(f"{name} did not resume: {process.communicate()[1].decode()}")
        effective_kills += process.returncode < 0 and not (run_directory / "family.safetensors").exists()
        partial_file_count += any(run_directory.glob(".*.partial"))
    resumed = manyways.resume(run_directory, progress=False)
    is_identical = all(jax.tree.leaves(jax.tree.map(np.array_equal, resumed.policy, uninterrupted.policy)))
    print(
        f"{name}: {effective_kills} kills before the end, "
        f"{partial_file_count} leaving a partial file; identical: {is_identical}"
    )


if __name__ == "__main__":
    for learner in RUNS:
        with tempfile.TemporaryDirectory() as directory:
            kill_and_resume(learner, Path(directory), int(sys.argv[1]) if sys.argv[1:] else 25, random.Random(0))
