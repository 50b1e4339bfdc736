"""Detects images whose values are category indices, such as the object types of a grid world."""

import math
from contextlib import closing

import numpy as np

from manyways.adapters.random_episodes import preserve_global_generators
from manyways.core.task import Task
from manyways.policy.layers import PIXEL_CATEGORY_COUNT
from manyways.rollout.collector import make_collector
from manyways.rollout.random_rollouts import iterate_random_rollouts, sample_contexts

_MAX_IMAGE_VALUES = 1024  # one-hot encoding multiplies the cost of the first layer
_PROBE_STEPS = 64


def has_categorical_images(task: Task) -> bool:
    """Whether every image is small, and their largest value under random actions is from 2 to 15."""
    images = task.obs.images
    if not images or any(math.prod(shape) > _MAX_IMAGE_VALUES for _, shape in images):
        return False
    with preserve_global_generators(), closing(make_collector(task, 1, _PROBE_STEPS, None)) as collector:
        steps = next(iterate_random_rollouts(task, collector, sample_contexts(task, collector)))
    pixels = np.asarray(steps.obs)[np.asarray(steps.valid)][:, task.obs.is_pixel]
    return bool(1 < pixels.max(initial=0) < PIXEL_CATEGORY_COUNT)
