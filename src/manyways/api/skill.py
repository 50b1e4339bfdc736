"""Calibrating the skill levels of a trained family."""

import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Annotated, Unpack

from pydantic import Field

from manyways.api.editing import edit_run
from manyways.api.env_comparison import describe_other_env
from manyways.api.env_overrides import EnvOverrides, build_task_with_overrides
from manyways.api.loading import FamilySource
from manyways.api.process_settings import use_process_settings
from manyways.api.validation import Seed, validate_arguments
from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.skill_calibration import MIN_EPISODE_COUNT, TARGET_HALF_WIDTH, calibrate_latents
from manyways.policy.family import Family
from manyways.policy.skill import SkillCalibration

CalibrationEpisodes = Annotated[int, Field(ge=MIN_EPISODE_COUNT, le=100_000)]
_MAX_NUM_ENVS = 2048
_MAX_SILENT_HALF_WIDTH = 2 * TARGET_HALF_WIDTH


@use_process_settings()
@validate_arguments
def calibrate_skill(
    run: FamilySource,
    *,
    episodes: CalibrationEpisodes | None = None,
    seed: Seed = 0,
    progress: bool = False,
    **overrides: Unpack[EnvOverrides],
) -> SkillCalibration:
    """Measure the skill levels of the members and of further latents, so that `skill=` gives that quality.

    Given a path, it stores the result through `edit_run`. Given a `Family`, it saves nothing: call `family.save()`.

    Args:
        episodes: Episodes for each latent. The default is as many as give 95% intervals of about 0.035 in quality,
            within a step budget.
        progress: Print the progress on stderr.

    Raises:
        InputError: if the family is no better than a random policy. The family is then unchanged.
    """
    with nullcontext(run) if isinstance(run, Family) else edit_run(run) as family:
        task = build_task_with_overrides(family, overrides, "calibrate")
        on_progress = partial(print, file=sys.stderr) if progress else None
        with Evaluator(task, family.policy, max_num_envs=_MAX_NUM_ENVS) as evaluator:
            calibration = calibrate_latents(family, evaluator, episodes, seed, on_progress)
        calibration = replace(calibration, measured_in=describe_other_env(family, task, overrides))
        family.skill_calibration = calibration
    if (half_width := calibration.half_widths.max()) > _MAX_SILENT_HALF_WIDTH:
        warnings.warn(
            f"With {calibration.episode_count:,} episodes for each latent, the quality at a skill level is known only "
            f"to within {half_width:.2f}. Raise `episodes`.",
            stacklevel=2,
        )
    return calibration
