"""Measures feature ranges, requests for styles, and families without named features. Run it from the clone.

    python benchmarks/styles.py range slip --seed 0 [--method duplex]
    python benchmarks/styles.py specialist slip --weight 0.3
    python benchmarks/styles.py unnamed soccer --seed 0 [--method plain]
    python benchmarks/styles.py rate

Each prints one line of JSON. A run that is already in --out is measured without training it again.
"""

import argparse
import json
import re
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import manyways
from manyways.api.env_overrides import build_task_with_overrides
from manyways.api.process_settings import use_process_settings
from manyways.core.method import Lens, Setup
from manyways.core.transition import Transition
from manyways.evaluation.evaluator import Episodes, Evaluator
from manyways.methods.episode_features import EpisodeFeatureModel

HELD_OUT_SEED = (99,)
CONTROL_SEED = (98,)
TARGET_COUNT = 10  # for one feature, and again for two at once
SPECIALIST_MEMORY_DECAY = 0.95
BASELINE_SETTINGS = {"offer": 0, "report": False}
ANCHOR_EPISODE_FACTOR = 8
LANDER = "examples/lander/lander.py:Lander"


class StyleTask(NamedTuple):
    env: str
    features: list[str]
    floor: float
    episodes: int  # held out, for each latent
    duplex_recipe: str | None = None  # where one was tuned for DUPLEX
    options: Mapping[str, Any] = {}


STYLE_TASKS = {
    "chickens": StyleTask("farmworld", ["chickens=share(chickens_eaten,towers_eaten)"], 0.9, 384),
    "slip": StyleTask("racing", ["slip"], 0.8, 128, "racing/drift"),
    "line": StyleTask("racing", ["line"], 0.97, 128),
    "line-and-slip": StyleTask("racing", ["line", "slip"], 0.8, 128),
    "contact": StyleTask("racing/traffic", ["contact"], 0.85, 128),
    "lander": StyleTask(LANDER, ["hover=total(hover_seconds)", "side"], 0.9, 64),
    "position": StyleTask("soccer", ["x", "y"], 0.9, 4096),
    "feet": StyleTask("benchmarks/foot_contacts.py:Walker", ["left", "right"], 0.7, 12, options={"minutes": 20}),
}
UNNAMED_TASKS = {
    "farmworld": "farmworld",
    "soccer": "soccer",
    "acrobot": "Acrobot-v1",
    "lander": "LunarLander-v3",
    "hopper": "Hopper-v5",
    "spread": "mpe2.simple_spread_v4:parallel_env",
}


class Specialist(manyways.Method):
    """One policy with one fixed preference: what a user would train by hand for one style."""

    feature_index: int = 0
    weight: float = 0.3  # relative to the task's advantage; the sign is the direction

    def latents(self, members: int, size: int, anchored: bool) -> manyways.Finite:
        return manyways.Finite(1)

    def streams(self, setup: Setup) -> tuple[manyways.Stream, ...]:
        return (manyways.Stream("style"),)

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> EpisodeFeatureModel:
        return EpisodeFeatureModel.initialize(setup)

    def observe(self, state: EpisodeFeatureModel, steps: Transition, lens: Lens, key: Any) -> EpisodeFeatureModel:
        return state.update(steps, lens.setup, jnp.float32(SPECIALIST_MEMORY_DECAY))

    def rewards(self, state: EpisodeFeatureModel, batch: Transition, lens: Lens) -> dict[str, Any]:
        return {"style": state.compute_centered_features(batch, lens.setup)[:, self.feature_index]}

    def weights(self, state: EpisodeFeatureModel, batch: Transition, lens: Lens) -> dict[str, Any]:
        style_std = lens.spreads["style"]
        return {"style": jnp.where(style_std > 1e-8, self.weight * lens.spreads["task"] / style_std, 0)}


def train_or_load(run_directory: Path, env: str, **options: Any) -> manyways.Family:
    if not (run_directory / "family.safetensors").exists():
        start_time = time.perf_counter()
        manyways.train(env, out=run_directory, progress=False, **options)
        (run_directory / "seconds.txt").write_text(f"{time.perf_counter() - start_time:.0f}")
    return manyways.load(run_directory)


@use_process_settings()
def evaluate_held_out(family: manyways.Family, task: StyleTask, latents: np.ndarray) -> tuple[Episodes, float, int]:
    """Return the episodes of `latents`, the random policy's return, and the time limit."""
    overrides: Any = {"env": task.env} if ":" in task.env else {}
    evaluation_task = build_task_with_overrides(family, overrides, "eval")
    with Evaluator(evaluation_task, family.policy) as evaluator:
        results = evaluator.evaluate_with_baseline(latents, task.episodes, HELD_OUT_SEED)
        # The latents share their initial states, whose effect is measured with more episodes of the first latent.
        more = evaluator.evaluate_latents(latents[:1], ANCHOR_EPISODE_FACTOR * task.episodes, CONTROL_SEED)
    start_effect = results.latents.features[0].mean(0) - more.features[0].mean(0)
    episodes = results.latents._replace(features=results.latents.features - start_effect)
    return episodes, float(results.random.returns.mean()), evaluation_task.max_steps


def sample_targets(ranges: Mapping[str, tuple[float, float]], seed: int) -> list[dict[str, float]]:
    rng = np.random.default_rng(seed)
    names = list(ranges)
    subsets = [[names[index % len(names)]] for index in range(TARGET_COUNT)]
    subsets += [names] * TARGET_COUNT if len(names) > 1 else []
    return [{name: rng.uniform(*ranges[name]) for name in subset} for subset in subsets]


def measure_preference(family: manyways.Family, task: StyleTask, seed: int) -> dict[str, Any]:
    ranges = family.feature_ranges
    names = list(ranges)
    end_targets = [{name: value} for name in names for value in ranges[name]]
    targets = end_targets + sample_targets(ranges, seed)
    with warnings.catch_warnings(action="ignore"):  # about corners that no latent reaches, which count as misses
        latents = np.array([family.anchor, *map(family.find_latent, targets)])
    episodes, random_return, time_limit = evaluate_held_out(family, task, latents)
    anchor_return, *returns = episodes.returns.mean(1)
    qualities = (np.array(returns) - random_return) / (anchor_return - random_return)
    features = [dict(zip(names, row, strict=True)) for row in episodes.features[1:].mean(1)]
    full_length_fractions = (episodes.lengths[1:] == time_limit).mean(1)

    result: dict[str, Any] = {"anchor_return": anchor_return, "random_return": random_return, "ranges": ranges}
    result["ends"] = [
        {"feature": name, "value": features[row][name], "quality": qualities[row], "full": full_length_fractions[row]}
        for row, (name,) in enumerate(end_targets)
    ]
    for size in {1, len(names)}:
        rows = [row for row in range(len(end_targets), len(targets)) if len(targets[row]) == size]
        misses = [(name, abs(features[row][name] - value)) for row in rows for name, value in targets[row].items()]
        result[f"targets_{size}"] = {
            "miss": np.mean([miss for _, miss in misses]),
            "relative_miss": np.mean([miss / (np.ptp(ranges[name]) or np.inf) for name, miss in misses]),
            "at_floor": np.mean(qualities[rows] >= task.floor),
        }
    return result


def measure_finite_family(family: manyways.Family, task: StyleTask) -> dict[str, Any]:
    episodes, random_return, _ = evaluate_held_out(family, task, np.eye(family.latents.size, dtype=np.float32))
    returns = episodes.returns.mean(1)
    features = episodes.features.mean(1)
    at_floor = features[returns - random_return >= task.floor * (returns[0] - random_return)]
    return {
        "returns": returns.tolist(),
        "random_return": random_return,
        "features": features.tolist(),
        "ranges": np.stack([at_floor.min(0), at_floor.max(0)], -1).tolist(),
    }


def run_style_task(arguments: argparse.Namespace, run_directory: Path) -> dict[str, Any]:
    task = STYLE_TASKS[arguments.task]
    options: dict[str, Any] = {"features": task.features, "quality": task.floor, "seed": arguments.seed, **task.options}
    if arguments.command == "specialist":
        options["method"] = Specialist(feature_index=arguments.feature_index, weight=arguments.weight)
    elif arguments.method:
        options["method"] = arguments.method
    else:
        return measure_preference(train_or_load(run_directory, task.env, **options), task, arguments.seed)
    env = (task.duplex_recipe if arguments.method == "duplex" else None) or task.env
    return measure_finite_family(train_or_load(run_directory, env, **options, settings=BASELINE_SETTINGS), task)


def run_unnamed_task(arguments: argparse.Namespace, run_directory: Path) -> dict[str, Any]:
    family = train_or_load(run_directory, UNNAMED_TASKS[arguments.task], method=arguments.method, seed=arguments.seed)
    keys = ("anchor_return", "random_return", "diversity", "selection_seconds")
    return {"members": len(family.members)} | {key: family.summary.get(key) for key in keys}


def measure_rates() -> dict[str, float]:
    """Return the steps per second of each method on `racing`, after compilation."""
    variants: dict[str, dict[str, Any]] = {"plain": {"method": "plain"}}
    variants |= {f"{count} features": {"features": list(range(count))} for count in (1, 3, 8, 16)}
    rates = {}
    for name, options in variants.items():
        rows: list[Mapping[str, Any]] = []
        manyways.train("racing", steps=1_500_000, settings={"offer": 0}, progress=rows.append, **options)
        rates[name] = float(np.median([row["steps_per_second"] for row in rows[1:]]))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["range", "specialist", "unnamed", "rate"])
    parser.add_argument("task", nargs="?", choices=sorted({*STYLE_TASKS, *UNNAMED_TASKS}))
    parser.add_argument("--method")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weight", type=float)
    parser.add_argument("--feature-index", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/styles"))
    arguments = parser.parse_args()
    if arguments.command == "rate":
        print(json.dumps(measure_rates()))
        return
    labels = {key: value for key, value in vars(arguments).items() if key != "out" and value is not None}
    run_directory = arguments.out / "_".join(map(str, labels.values()))
    run_task = run_unnamed_task if arguments.command == "unnamed" else run_style_task
    result = run_task(arguments, run_directory)
    document = labels | {"seconds": int((run_directory / "seconds.txt").read_text())} | result
    print(
        re.sub(r"-?\d+\.\d{5,}(e-?\d+)?", lambda match: f"{float(match[0]):.4g}", json.dumps(document, default=float))
    )


if __name__ == "__main__":
    main()
