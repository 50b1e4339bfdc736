"""The environment arguments of a locomotion task, and the spec that follows from them."""

from functools import cached_property
from typing import Literal

import numpy as np
from gymnasium.spaces import Box
from pydantic import Field

from manyways.core.config_base import Settings
from manyways.core.env import HostVectorEnv, Range, Spec
from manyways.core.errors import import_extra
from manyways.envs.locomotion.robots import ROBOTS, RobotModel

_TASK_RANGES = {"walk": Range(0, 0, True), "jump": Range(1, 1, True), "both": Range(0, 1, True)}


class LocomotionConfig(Settings):
    body: Literal["walker2d", "ant"] = "walker2d"
    task: Literal["standard", "walk", "jump", "both"] = "standard"
    steps: int = Field(1000, ge=1)
    ceiling_cost: float = Field(20.0, ge=0)  # per step and meter of torso height above the ceiling

    @property
    def robot(self) -> RobotModel:
        return ROBOTS[self.body]

    @cached_property
    def spec(self) -> Spec:
        robot = self.robot
        contexts = {"gravity": Range(9.81, 9.81)}
        if self.task != "standard":
            low, high = robot.ceiling_range
            contexts = {
                "gravity": Range(7.5, 12.5),
                # Jumping ignores the ceiling. Its constant value is within the training range of task="both".
                "ceiling": Range(high if self.task == "jump" else low, high),
                "task": _TASK_RANGES[self.task],
            }
        scales = ["friction", *(f"strength_{index}" for index in range(len(robot.joints)))]
        return Spec(
            observation_space=Box(-np.inf, np.inf, (robot.observation_size,), np.float32),
            action_space=Box(-1.0, 1.0, (len(robot.joints),), np.float32),
            max_steps=self.steps,
            features=(*robot.foot_geoms, *robot.joints),
            contexts=contexts | dict.fromkeys(scales, Range(1.0, 1.0)),
            fps=1 / robot.step_seconds,
        )

    def open(self, num_envs: int, num_threads: int = 1) -> HostVectorEnv:
        """Create `num_envs` simulations, stepped on `num_threads` threads including the calling thread."""
        import_extra("mujoco.batch", "mujoco")
        from manyways.envs.locomotion.simulation import LocomotionVectorEnv

        return LocomotionVectorEnv(
            self.robot,
            self.spec,
            num_envs=num_envs,
            num_threads=num_threads,
            is_standard_task=self.task == "standard",
            ceiling_cost=self.ceiling_cost,
        )
