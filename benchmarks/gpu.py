"""Train recipes on a GPU, and print each run's time after compilation, step rate and results.

python benchmarks/gpu.py RECIPE... [--seeds 0 1 2] [--method plain]
"""

import argparse
import tempfile
from pathlib import Path

import jax

import manyways
from manyways.experiments.farmworld import measure_specialization
from manyways.experiments.racing import measure_racing_lines
from manyways.storage.run_directory import RunDirectory


def measure_recipe(recipe: str, settings: dict[str, object]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        family = manyways.train(
            recipe, out=directory, progress=False, settings=settings | {"offer": 0, "report": False}
        )
        # The first row is logged when the first call, which includes compilation, returns.
        first_row, *_, last_row = RunDirectory(Path(directory)).read_log()
    rate = (last_row["steps"] - first_row["steps"]) / (last_row["seconds"] - first_row["seconds"])
    timing = {
        "Million steps": last_row["steps"] / 1e6,
        "Million steps/s": rate / 1e6,
        "After compiling, s": last_row["steps"] / rate,
    }
    measure_results = measure_racing_lines if family.config["env"] == "racing" else measure_specialization
    return timing | {"Seconds": last_row["seconds"]} | measure_results(family)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", help="on Farmworld or racing")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--method")
    arguments = parser.parse_args()
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    for recipe in arguments.recipes:
        for seed in arguments.seeds:
            settings = {"seed": seed} | ({"method": arguments.method} if arguments.method else {})
            results = "; ".join(f"{name} {value:.4g}" for name, value in measure_recipe(recipe, settings).items())
            print(f"{recipe}, seed {seed}: {results}", flush=True)


if __name__ == "__main__":
    main()
