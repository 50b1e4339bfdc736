"""The memory that training takes for large observations, computed before anything is allocated."""

import math
import os
import sys
from collections.abc import Mapping

import numpy as np

from manyways.core.errors import InputError
from manyways.core.task import Task
from manyways.policy.frame_stack import FrameStack

_FLOAT_BYTES = 4
# A Python environment's rollout exists as a list of steps, as stacked arrays, and on the device.
_ROLLOUT_COPIES = 3
# An update holds the whole rollout's network inputs as float32, before and after normalization, and their successors.
_INPUT_COPIES = 4
# For the actor and the critic: weights, gradients and two Adam moments, before and after an update.
_WEIGHT_COPIES = 16
_DEFAULT_ROLLOUT_BYTES = 2**30
_MIN_DEFAULT_AGENT_STEPS = 256
_MIN_DEFAULT_ENVS = 8
_WINDOWS_MEMORY_BYTES = 64 * 2**30  # the standard library cannot query it there


def fit_default_rollout(task: Task, history: int, defaults: Mapping[str, int]) -> dict[str, int]:
    """Return a learner's default `envs` and `rollout`, reduced so that one rollout takes at most about 1 GB."""
    num_envs, num_steps = defaults["envs"], defaults["rollout"]
    max_agent_steps = max(_DEFAULT_ROLLOUT_BYTES // _count_step_bytes(task, history), _MIN_DEFAULT_AGENT_STEPS)
    max_env_steps = math.ceil(max_agent_steps / task.spec.agents)
    if num_envs * num_steps > max_env_steps and not task.fixed_num_envs:
        # Fewer instances come first, because shorter rollouts bias the advantages.
        num_envs = min(num_envs, max(max_env_steps // num_steps, _MIN_DEFAULT_ENVS))
    return {"envs": num_envs, "rollout": min(num_steps, math.ceil(max_env_steps / num_envs))}


def estimate_peak_bytes(task: Task, history: int, env_steps: int, network_width: int) -> int:
    """Estimate the peak memory of an iteration of `env_steps` steps, without a replay buffer or the libraries."""
    stacked_layout = FrameStack(task.obs, task.actions, history).stacked_layout
    input_weight_count = int((~stacked_layout.is_pixel).sum()) * network_width
    rollout_bytes = env_steps * task.spec.agents * _count_step_bytes(task, history)
    return rollout_bytes + _WEIGHT_COPIES * _FLOAT_BYTES * input_weight_count


def check_peak_memory(task: Task, history: int, env_steps: int, network_width: int, learner_name: str) -> None:
    peak_bytes = estimate_peak_bytes(task, history, env_steps, network_width)
    if peak_bytes > (memory_bytes := get_physical_memory_bytes()):
        raise InputError(
            f"An iteration of {env_steps:,} steps, with observations of {task.obs.size:,} values, would take about "
            f"{peak_bytes / 2**30:.0f} GB, and this machine has {memory_bytes / 2**30:.0f} GB. Lower "
            f"{learner_name}.envs, {learner_name}.rollout, history or network.width, or reduce the observation."
        )


def get_physical_memory_bytes() -> int:
    if sys.platform == "win32":
        return _WINDOWS_MEMORY_BYTES
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _count_step_bytes(task: Task, history: int) -> int:
    """Return the peak memory for each agent step of a rollout. It stores `history` observations and the next one."""
    stored_bytes = (history + 1) * task.obs.size * np.dtype(task.obs.dtype).itemsize
    return _ROLLOUT_COPIES * stored_bytes + _INPUT_COPIES * _FLOAT_BYTES * history * task.obs.size
