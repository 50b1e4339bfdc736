"""A two-legged crawler, from its own MuJoCo model. The reward is its forward speed, up to 1 m/s."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco import MujocoEnv

JOINTS = ("front_hip", "front_knee", "back_hip", "back_knee")
EPISODE_STEPS = 100
FRAME_SKIP = 5
MAX_PITCH = 1.2  # radians; beyond it the crawler has fallen


class Crawler(MujocoEnv):
    metadata: ClassVar = {"render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"], "render_fps": 20}

    def __init__(self, broken: str | None = None, render_mode: str | None = None) -> None:
        model_path = str(Path(__file__).resolve().with_suffix(".xml"))
        observation_space = spaces.Box(-np.inf, np.inf, (13,), np.float64)
        super().__init__(
            model_path, FRAME_SKIP, observation_space, render_mode, width=320, height=240, camera_name="side"
        )
        if broken:
            self.model.actuator(broken).gear[0] = 0

    def reset_model(self) -> np.ndarray:
        self.step_count = 0
        self.set_state(self.init_qpos + self.np_random.uniform(-0.02, 0.02, self.model.nq), self.init_qvel)
        return self._get_observation()

    def step(self, action: np.ndarray) -> tuple:
        previous_x = self.data.qpos[0]
        self.do_simulation(action, self.frame_skip)
        self.step_count += 1
        speed = (self.data.qpos[0] - previous_x) / self.dt
        fell = bool(abs(self.data.qpos[2]) > MAX_PITCH)
        angles = dict(zip(JOINTS, self.data.qpos[3:].tolist(), strict=True))
        return self._get_observation(), min(speed, 1.0), fell, self.step_count == EPISODE_STEPS, angles | {"fell": fell}

    def _get_observation(self) -> np.ndarray:
        return np.concatenate([self.data.qpos[1:], self.data.qvel])


def set_friction(env: Crawler, value: float) -> None:
    # Set every geom, because a contact uses the larger of its two frictions.
    env.unwrapped.model.geom_friction[:, 0] = value
