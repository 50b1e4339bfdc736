"""Compare a 12-run sweep on a local Ray cluster, with one worker killed midway, with the same sweep run locally.

python benchmarks/cluster.py
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import manyways

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from local_cluster import kill_worker_after_checkpoint, start_local_cluster

SWEEP = """
env = "cartpole"
steps = "400k"
network.width = 16
checkpoint_seconds = 0.5
offer = 0
report = false
seeds = [0, 1, 2, 3, 4, 5]
grid.method = ["adap", "duplex"]
"""


def have_equal_weights(first_path: Path, second_path: Path) -> bool:
    actors = [manyways.load(path).policy.actor for path in (first_path, second_path)]
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, *actors)))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        sweep_path = Path(directory, "sweep.toml")
        ray_directory = Path(directory, "ray")
        local_directory = Path(directory, "local")
        sweep_path.write_text(SWEEP)
        with start_local_cluster(num_cpus=2) as address, kill_worker_after_checkpoint(ray_directory) as killed:
            manyways.sweep(sweep_path, out=ray_directory, ray=address, progress=False)
        manyways.sweep(sweep_path, out=local_directory, progress=False)
        runs = [path.relative_to(ray_directory) for path in ray_directory.glob("*/*/family.safetensors")]
        equal_count = sum(have_equal_weights(ray_directory / run, local_directory / run) for run in runs)
        print(f"A worker was killed: {bool(killed)}; {len(runs)} results, {equal_count} equal to the local ones")


if __name__ == "__main__":
    main()
