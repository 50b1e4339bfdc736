"""Peak memory and time of default training on large observations, with selection and the report. Linux only.

python benchmarks/large_observations.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODE_STEPS = 20
# The arguments of `manyways train`. Each run has at least three iterations.
CASES = {
    "84 x 84 x 3 images, history=4": ["--env-arg", "shape=[84,84,3]", "--history", "4", "--steps", "1500"],
    "10,000 numbers": ["--env-arg", "shape=[10000]", "--steps", "6000"],
    "100,000 numbers": ["--env-arg", "shape=[100000]", "--steps", "800"],
}


class LargeObservationEnv(gymnasium.Env):
    """The rewarded action is the level of the observation's entries. Three axes make it an image."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape: list[int]) -> None:
        self.observation_space = spaces.Box(0, 255, shape, np.uint8 if len(shape) == 3 else np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action: int) -> tuple:
        reward = float(action == self.target)
        self.step_count += 1
        return self.sample_observation(), reward, self.step_count == EPISODE_STEPS, False, {}

    def sample_observation(self) -> np.ndarray:
        self.target = self.np_random.integers(2)
        return np.full(self.observation_space.shape, 255 * self.target, self.observation_space.dtype)


def measure_run(arguments: list[str]) -> tuple[float, float]:
    """Return the peak gigabytes, and the seconds per step after the first iteration, which compiles."""
    with tempfile.TemporaryDirectory() as directory:
        run_path = Path(directory, "run")
        command = [sys.executable, "-m", "manyways", "train", f"{__file__}:LargeObservationEnv", "--out", run_path]
        process = subprocess.Popen([*command, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Training with {arguments} failed")
        first_row, *_, last_row = map(json.loads, (run_path / "metrics.jsonl").read_text().splitlines())
    step_seconds = (last_row["seconds"] - first_row["seconds"]) / (last_row["steps"] - first_row["steps"])
    return usage.ru_maxrss * 1024 / 1e9, step_seconds


if __name__ == "__main__":
    for name, arguments in CASES.items():
        gigabytes, step_seconds = measure_run(arguments)
        print(f"{name}: peak {gigabytes:.2f} GB, {1000 * step_seconds:.2f} ms a step", flush=True)
