"""A single-agent task as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from manyways.adapters.single_env_runner import SingleEnvRunner
from manyways.core.errors import import_extra
from manyways.core.task import Task


class GymnasiumEnv(gymnasium.Env):
    def __init__(self, task: Task, render_mode: str | None) -> None:
        self._runner = SingleEnvRunner(task, render_mode)
        self.render_mode = render_mode
        self.observation_space = task.spec.observation_space
        self.action_space = task.spec.action_space
        self.metadata = self._runner.metadata

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        view = self._runner.reset(self.np_random)
        return self._runner.get_obs(view, 0), self._runner.get_context_info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self._runner.step([action], np.ones(1, bool))
        obs, reward, terminated, truncated, info = self._runner.get_agent_step(result, 0)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return self._runner.render() if self.render_mode else None

    def close(self) -> None:
        self._runner.close()


def to_standard_api(task: Task, render_mode: str | None) -> Any:
    """Return a Gymnasium environment or, if `task` has several agents, a PettingZoo parallel or AEC one."""
    if task.spec.agents == 1 and not task.spec.turn_based:
        return GymnasiumEnv(task, render_mode)
    import_extra("pettingzoo", "pettingzoo")
    from manyways.adapters.to_pettingzoo import AecEnv, ParallelEnv

    return (AecEnv if task.spec.turn_based else ParallelEnv)(task, render_mode)
