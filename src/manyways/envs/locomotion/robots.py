"""Robot-specific constants and formulas, equal to those of Gymnasium's v5 tasks."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float


class RobotModel(ABC):
    """Methods take a `mujoco.batch.Batch` and return one row for each environment instance in it."""

    xml: str
    num_substeps: int
    step_seconds: float
    observation_size: int
    foot_geoms: ClassVar[dict[str, str]]  # feature name -> geom
    joints: tuple[str, ...]  # the hinges, which are the last entries of qpos
    height_index: int  # of the torso's height in qpos
    control_cost: float
    contact_cost: float
    ceiling_range: tuple[float, float]
    camera: tuple[float, float, float]  # distance, elevation, look-at height

    @abstractmethod
    def sample_reset_noise(
        self, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, " qpos"], Float[np.ndarray, " qvel"]]:
        """Sample the offsets that a reset adds to the default qpos and qvel."""

    @abstractmethod
    def get_forward_position(self, batch: Any) -> Float[np.ndarray, " envs"]:
        """Return a copy of the position whose rate of change is the forward reward."""

    @abstractmethod
    def is_healthy(self, batch: Any, allow_jumping: bool) -> Bool[np.ndarray, " envs"]: ...

    @abstractmethod
    def compute_observations(
        self, batch: Any, forces: Float[np.ndarray, "envs bodies 6"]
    ) -> Float[np.ndarray, "envs obs"]: ...


class Walker2d(RobotModel):
    xml = "walker2d_v5.xml"
    num_substeps = 4
    step_seconds = 0.008
    observation_size = 17
    foot_geoms: ClassVar = {"contact_right": "foot_geom", "contact_left": "foot_left_geom"}
    joints = ("thigh_right", "leg_right", "foot_right", "thigh_left", "leg_left", "foot_left")
    height_index = 1
    control_cost = 1e-3
    contact_cost = 0.0
    ceiling_range = (1.2, 1.5)
    camera = (3.6, -8.0, 1.0)

    def sample_reset_noise(
        self, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, " qpos"], Float[np.ndarray, " qvel"]]:
        return rng.uniform(-5e-3, 5e-3, 9), rng.uniform(-5e-3, 5e-3, 9)

    def get_forward_position(self, batch: Any) -> Float[np.ndarray, " envs"]:
        return batch.qpos[:, 0].copy()

    def is_healthy(self, batch: Any, allow_jumping: bool) -> Bool[np.ndarray, " envs"]:
        height, pitch = batch.qpos[:, 1:3].T
        return (height > 0.8) & (allow_jumping | (height < 2.0)) & (abs(pitch) < 1.0)

    def compute_observations(
        self, batch: Any, forces: Float[np.ndarray, "envs bodies 6"]
    ) -> Float[np.ndarray, "envs obs"]:
        return np.concatenate([batch.qpos[:, 1:], batch.qvel.clip(-10, 10)], axis=1, dtype=np.float32)


class Ant(RobotModel):
    xml = "ant.xml"
    num_substeps = 5
    step_seconds = 0.05
    observation_size = 105
    foot_geoms: ClassVar = {
        "contact_1": "left_ankle_geom",
        "contact_2": "right_ankle_geom",
        "contact_3": "third_ankle_geom",
        "contact_4": "fourth_ankle_geom",
    }
    joints = tuple(f"{joint}_{leg}" for leg in "1234" for joint in ("hip", "ankle"))
    height_index = 2
    control_cost = 0.5
    contact_cost = 5e-4
    ceiling_range = (0.8, 1.2)
    camera = (4.0, -15.0, 0.7)

    def sample_reset_noise(
        self, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, " qpos"], Float[np.ndarray, " qvel"]]:
        return rng.uniform(-0.1, 0.1, 15), 0.1 * rng.standard_normal(14)

    def get_forward_position(self, batch: Any) -> Float[np.ndarray, " envs"]:
        # Gymnasium reads xpos, which lags qpos by part of a substep.
        return batch.xpos[:, 1, 0].copy()

    def is_healthy(self, batch: Any, allow_jumping: bool) -> Bool[np.ndarray, " envs"]:
        height = batch.qpos[:, 2]
        if not allow_jumping:
            return (height >= 0.2) & (height <= 1.0)
        # Without the height limit, an ant that flipped would lie on its back and keep the healthy reward.
        is_upright = np.square(batch.qpos[:, 4:6]).sum(axis=1) < 0.5
        return (height >= 0.2) & is_upright

    def compute_observations(
        self, batch: Any, forces: Float[np.ndarray, "envs bodies 6"]
    ) -> Float[np.ndarray, "envs obs"]:
        parts = [batch.qpos[:, 2:], batch.qvel, forces[:, 1:].reshape(len(forces), -1)]
        return np.concatenate(parts, axis=1, dtype=np.float32)


ROBOTS: dict[str, RobotModel] = {"walker2d": Walker2d(), "ant": Ant()}
