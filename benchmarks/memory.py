"""Peak memory of `manyways train`, for a run and for one ten times as long. Linux only.

python benchmarks/memory.py paper/cartpole 400000
"""

import os
import subprocess
import sys
import tempfile


def measure_peak_megabytes(env: str, steps: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "manyways", "train", env, "--steps", str(steps), "--out", f"{directory}/run"]
        # An empty cache, because compilation determines the peak.
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    for step_count in (int(sys.argv[2]), 10 * int(sys.argv[2])):
        print(
            f"{sys.argv[1]}, {step_count:,} steps: {measure_peak_megabytes(sys.argv[1], step_count):.0f} MB", flush=True
        )
