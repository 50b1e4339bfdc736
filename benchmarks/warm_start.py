"""Count the members that stay nearest their old selves after a warm start at default settings.

The changes are a balance patch to the arena example, and a reward that is scaled and shifted. Finished runs are reused.

    python benchmarks/warm_start.py OUTPUT_DIRECTORY [--seeds 0 1 2] [--changes reach scale-up] [--steps 500000]
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

import manyways
from manyways.evaluation.diversity import compute_feature_scale, compute_whitening_matrix
from manyways.evaluation.evaluator import BaselineComparison, Episodes
from manyways.experiments.experiment import make_evaluator
from manyways.storage.run_directory import RunDirectory

ARENA_DIRECTORY = Path(__file__).resolve().parents[1] / "examples/arena"
sys.path.append(str(ARENA_DIRECTORY))
from arena import Arena  # noqa: E402 - the examples are not a package

EPISODES = 48
WARM_START_FRACTION = 0.2  # of the original run's steps
CHANGES = {
    "reach": {"reach": 15},
    "scale-up": {"scale": 100, "shift": -50},
    "scale-down": {"scale": 0.01, "shift": 0.05},
}
GAME = {
    "agents": "red",
    "env": f"{Path(__file__).resolve()}:AffineRewardArena",
    "others": f"{ARENA_DIRECTORY}/arena.py:bot",
}


class AffineRewardArena(Arena):
    """Episodes have a fixed length, so neither `scale` nor `shift` changes which policies are good."""

    def __init__(self, scale: float = 1.0, shift: float = 0.0, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.scale = scale
        self.shift = shift

    def step(self, actions: dict[str, Any]) -> tuple[dict, ...]:
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: self.scale * reward + self.shift for agent, reward in rewards.items()}, *rest


def train_or_load(path: Path, env: str, **options: Any) -> manyways.Family:
    if not RunDirectory(path).is_finished:
        # Selection and the report do not change the weights.
        manyways.train(env, out=path, settings={"report": False, "offer": 0}, progress=False, **options)
    return manyways.load(path)


def evaluate_latents(family: manyways.Family, env_args: dict[str, float]) -> BaselineComparison:
    """Evaluate every latent, the anchor first, and a random policy."""
    with make_evaluator(family, env_args=env_args, **GAME) as evaluator:
        return evaluator.evaluate_with_baseline(np.eye(family.latents.size), EPISODES, (0,))


def count_preserved_latents(before: Episodes, after: Episodes) -> int:
    """Count the latents whose mean features in `after` are nearest to their own in `before`."""
    scale = compute_feature_scale(before)
    whitening = compute_whitening_matrix(before.features / scale)
    distances = cdist(after.features.mean(1) / scale @ whitening, before.features.mean(1) / scale @ whitening)
    return int((distances.argmin(1) == np.arange(len(distances))).sum())


def count_latents_above_floor(result: BaselineComparison, floor: float) -> int:
    gains = result.latents.returns.mean(1) - result.random.returns.mean()
    return int((gains >= floor * gains[0]).sum())


def measure_seed(directory: Path, seed: int, steps: int, changes: list[str]) -> None:
    original = train_or_load(directory / "original", str(ARENA_DIRECTORY / "arena.toml"), steps=steps, seed=seed)
    before = evaluate_latents(original, {})
    for name in changes:
        warm_steps = int(WARM_START_FRACTION * steps)
        family = train_or_load(directory / name, steps=warm_steps, start_from=original, env_args=CHANGES[name], **GAME)
        after = evaluate_latents(family, CHANGES[name])
        preserved_count = count_preserved_latents(before.latents, after.latents)
        passing_count = count_latents_above_floor(after, original.config["quality"])
        print(f"| {seed} | {name} | {preserved_count} of {original.latents.size} | {passing_count} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--changes", nargs="*", choices=CHANGES, default=["reach", "scale-up"])
    parser.add_argument("--steps", type=int, default=500_000, help="of the original run")
    arguments = parser.parse_args()
    print("| Seed | Change | Nearest to their old selves | Meet the floor |\n|---|---|---|---|")
    for seed in arguments.seeds:
        measure_seed(arguments.output_directory / f"seed-{seed}", seed, arguments.steps, arguments.changes)


if __name__ == "__main__":
    main()
