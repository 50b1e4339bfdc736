"""The measured quality at requested skills, and whether members keep their order on each feature.

python benchmarks/skill.py RUN [--env ENV] [--episodes N] [--other-latents N]

A run that is not calibrated is calibrated in memory with the defaults. Nothing is written.
"""

import argparse
import itertools
import time

import numpy as np
from jaxtyping import Float

import manyways
from manyways.api.env_overrides import build_task_with_overrides
from manyways.api.process_settings import use_process_settings
from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.skill_calibration import evaluate_with_handicaps
from manyways.evaluation.statistics import ReferenceReturns

SKILLS = (0.25, 0.5, 0.75)
TOLERANCE = 0.07
SEED = (9001,)  # calibration uses another namespace, so these episodes are held out
ORDERED_Z_SCORE = 4  # two members have an order on a feature if their means differ by this many standard errors
REVERSED_Z_SCORE = 2
LARGE_EFFECT_SIZE = 1  # a difference of means, in standard deviations between episodes


def compare_pairs(features: Float[np.ndarray, "members episodes features"]) -> Float[np.ndarray, "pairs features"]:
    """Return each pair's difference of mean features, in pooled standard deviations between episodes."""
    first, second = np.array(list(itertools.combinations(range(len(features)), 2))).T
    means = features.mean(1)
    variances = features.var(1)
    return (means[first] - means[second]) / np.sqrt((variances[first] + variances[second]) / 2 + 1e-12)


def print_order(features: Float[np.ndarray, "skills members episodes features"], feature_names: list[str]) -> None:
    """`features[0]` is at full skill, and the rest are at `SKILLS`."""
    full_effects, *effects_by_skill = map(compare_pairs, features)
    standard_error = np.sqrt(2 / features.shape[2])
    thresholds = {"significant": ORDERED_Z_SCORE * standard_error, "large": LARGE_EFFECT_SIZE}
    for (label, threshold), (skill, effects) in itertools.product(
        thresholds.items(), zip(SKILLS, effects_by_skill, strict=True)
    ):
        is_ordered = np.abs(full_effects) > threshold
        aligned_effects = effects * np.sign(full_effects)
        is_reversed = is_ordered & (aligned_effects < -REVERSED_Z_SCORE * standard_error)
        reversed_counts = {name: int(count) for name, count in zip(feature_names, is_reversed.sum(0), strict=True)}
        print(
            f"Skill {skill}: of {is_ordered.sum()} {label} differences, {(aligned_effects[is_ordered] > 0).sum()} keep "
            f"their sign and {is_reversed.sum()} are significantly reversed",
            {name: count for name, count in reversed_counts.items() if count} or "",
        )


@use_process_settings()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--env", help="The environment, if the run uses your own code.")
    parser.add_argument("--episodes", type=int, default=400, help="Held-out episodes for each latent and skill.")
    parser.add_argument("--other-latents", type=int, default=0, help="Also measure latents that are not calibrated.")
    arguments = parser.parse_args()
    family = manyways.load(arguments.run)
    if family.anchor is None or len(family.members) < 2:
        parser.error("The run must have an anchor and at least two members.")
    if family.skill_calibration is None:
        start_time = time.perf_counter()
        manyways.calibrate_skill(family, env=arguments.env)
        print(f"Calibration took {time.perf_counter() - start_time:.0f} s")
    calibration = family.skill_calibration
    print(f"{len(calibration.latents)} calibrated latents, {calibration.episode_count} episodes each")

    member_count = len(family.members)
    other_latents = family.sample(arguments.other_latents, SEED[0])
    latents = np.vstack([*(member.latent for member in family.members.values()), other_latents])
    skills = (1.0, *SKILLS)
    rows = np.vstack([*[latents] * len(skills), family.anchor])
    handicaps = np.hstack([*(family.compute_handicap(latents, skill) for skill in skills), 0])
    task = build_task_with_overrides(family, {"env": arguments.env}, "eval")
    with Evaluator(task, family.policy, max_num_envs=2048) as evaluator:
        results = evaluate_with_handicaps(evaluator, rows, handicaps, arguments.episodes, SEED)

    reference = ReferenceReturns(random=results.returns[-1], anchor=results.returns[-2])
    returns = results.returns[:-2].reshape(len(skills), len(latents), -1)
    qualities = reference.compute_quality(returns)
    names = [*family.members, *(f"latent {index}" for index in range(len(other_latents)))]
    print(f"{'Skill':10}", *(f"{skill:<13}" for skill in skills))
    for index, name in enumerate(names):
        half_widths = map(reference.compute_quality_half_width, returns[:, index])
        cells = zip(qualities[:, index], half_widths, strict=True)
        print(f"{name:10}", *(f"{quality:.3f} ± {half_width:.3f}" for quality, half_width in cells))
    errors = np.abs(qualities[1:] - np.array(SKILLS)[:, None])
    for label, group in (("Members", errors[:, :member_count]), ("Other latents", errors[:, member_count:])):
        if group.size:
            print(
                f"{label}: {(group <= TOLERANCE).sum()} of {group.size} within {TOLERANCE}; mean error "
                f"{group.mean():.3f}, largest {group.max():.3f}"
            )
    features = results.features[:-2].reshape(*returns.shape, -1)
    print_order(features[:, :member_count], task.feature_names)


if __name__ == "__main__":
    main()
