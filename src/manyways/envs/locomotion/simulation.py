"""A vector environment of robots on `mujoco.batch`."""

from functools import cached_property
from importlib.resources import files
from typing import Any

import mujoco
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8, UInt32
from mujoco.batch import Batch

from manyways.core.env import Context, HostStep, HostVectorEnv, Outcome, Spec, View
from manyways.core.errors import EnvError, InputError
from manyways.envs.locomotion.rendering import Camera
from manyways.envs.locomotion.robots import RobotModel

_DIVERGENCE_WARNINGS = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{name}")) for name in ("QPOS", "QVEL", "QACC", "CTRL")
]
# These models need a few kilobytes, whereas MuJoCo's default arena reserves 14 MB per instance.
_MEMORY_BYTES = 1 << 19


def load_model(robot: RobotModel) -> Any:
    """Load Gymnasium's model, and add a sensor that counts each foot's contacts."""
    spec = mujoco.MjSpec.from_string((files("gymnasium") / "envs/mujoco/assets" / robot.xml).read_text())
    for geom in robot.foot_geoms.values():
        spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=mujoco.mjtObj.mjOBJ_GEOM,
            objname=geom,
            intprm=[1 << int(mujoco.mjtConDataField.mjCONDATA_FOUND), 0, 1],
        )
    spec.memory = _MEMORY_BYTES
    return spec.compile()


class LocomotionVectorEnv(HostVectorEnv):
    def __init__(
        self,
        robot: RobotModel,
        spec: Spec,
        num_envs: int,
        num_threads: int,
        is_standard_task: bool,
        ceiling_cost: float,
    ) -> None:
        self.robot = robot
        self.spec = spec
        self.num_envs = num_envs
        self.is_standard_task = is_standard_task
        self.ceiling_cost = ceiling_cost
        self.model = load_model(robot)
        # Contact forces are computed from an instance's full MjData, which only a persistent batch keeps.
        self.batch = Batch(self.model, num_envs, num_threads, persistent=robot.contact_cost > 0)
        self.batch.bind("xpos")
        self._scratch = mujoco.MjData(self.model)
        self._forces = np.zeros((num_envs, self.model.nbody, 6))
        self._ceiling = np.full(num_envs, np.inf)
        self._jumping = np.zeros(num_envs, bool)

    def reset(
        self, env_indices: Int[np.ndarray, " resets"], seeds: UInt32[np.ndarray, " resets"], context: Context
    ) -> View:
        batch = self.batch
        self._set_context(env_indices, context)
        reset_mask = np.zeros(self.num_envs, bool)
        reset_mask[env_indices] = True
        batch.reset(reset_mask, stage=mujoco.mjtStage.mjSTAGE_NONE)
        qpos = batch.qpos
        qvel = batch.qvel
        for env_index, seed in zip(env_indices, seeds, strict=True):
            position, velocity = self.robot.sample_reset_noise(np.random.default_rng(int(seed)))
            qpos[env_index] += position
            qvel[env_index] += velocity
        batch.forward(reset_mask)
        self._forces[env_indices] = 0.0
        obs = self.robot.compute_observations(batch, self._forces)[env_indices]
        return View(obs[:, None], np.ones((len(obs), 1), bool))

    def step(self, action: Float[np.ndarray, "envs 1 joints"], active: Bool[np.ndarray, "envs 1"]) -> HostStep:
        batch = self.batch
        robot = self.robot
        is_active = np.asarray(active, bool)[:, 0]
        control = np.where(is_active[:, None], np.asarray(action)[:, 0], 0.0)
        previous_position = robot.get_forward_position(batch)
        foot_contacts = self._step_physics(control, is_active)

        speed = (robot.get_forward_position(batch) - previous_position) / robot.step_seconds
        is_healthy = robot.is_healthy(batch, allow_jumping=not self.is_standard_task)
        airborne_fraction = (~foot_contacts.any(axis=2)).mean(axis=1)
        # Backward speed is never scaled, or moving forward in the air and back on the ground would be rewarded.
        speed = np.where(self._jumping & (speed > 0), speed * airborne_fraction, speed)
        overshoot = np.maximum(batch.qpos[:, robot.height_index] - self._ceiling, 0.0)
        reward = (
            speed
            + is_healthy
            - robot.control_cost * np.square(control).sum(axis=1)
            - robot.contact_cost * np.square(self._forces).sum(axis=(1, 2))
            - self.ceiling_cost * overshoot
        )
        angles = batch.qpos[:, -len(robot.joints) :]
        features = np.concatenate([foot_contacts.mean(axis=1), angles], axis=1, dtype=np.float32)
        return HostStep(
            View(robot.compute_observations(batch, self._forces)[:, None], np.ones((self.num_envs, 1), bool)),
            Outcome(reward.astype(np.float32)[:, None], ~is_healthy[:, None], features[:, None]),
        )

    def render(self, env_index: int) -> UInt8[np.ndarray, "height width 3"] | None:
        return self._camera.render(self.batch.qpos[env_index], self._ceiling[env_index])

    def close(self) -> None:
        if "_camera" in vars(self):
            self._camera.close()
            del self._camera

    @cached_property
    def _camera(self) -> Camera:
        return Camera(load_model(self.robot), self.robot)

    def _step_physics(
        self, control: Float[np.ndarray, "envs joints"], is_active: Bool[np.ndarray, " envs"]
    ) -> Bool[np.ndarray, "envs substeps feet"]:
        """Step the instances marked in `is_active`, and return which feet touch the ground in each substep."""
        batch = self.batch
        num_substeps = self.robot.num_substeps
        batch.ctrl[:] = control
        foot_contacts = np.zeros((self.num_envs, num_substeps, len(self.robot.foot_geoms)), bool)
        # Every substep is recorded, so that a ground contact between two steps is not missed.
        foot_contacts[is_active] = batch.rollout(num_substeps, record=("sensordata",), ids=is_active)["sensordata"] > 0
        if batch.warning[is_active][:, _DIVERGENCE_WARNINGS, 1].any():
            # MuJoCo has silently reset the robot to the origin, which would be rewarded as speed.
            raise EnvError("The MuJoCo simulation diverged. Check for extreme contexts or non-finite actions.")
        if self.robot.contact_cost:
            # The batch leaves cfrc_ext at zero, and a sensor would give another Runge-Kutta stage's forces.
            scratch = self._scratch
            forces = scratch.cfrc_ext
            for env_index in np.flatnonzero(is_active).tolist():
                mujoco.mj_rnePostConstraint(self.model, batch.get_data(env_index, scratch))
                self._forces[env_index] = forces
            self._forces.clip(-1.0, 1.0, out=self._forces)
        return foot_contacts

    def _set_context(self, env_indices: Int[np.ndarray, " resets"], context: Context) -> None:
        batch = self.batch
        model = self.model
        friction = np.asarray(context["friction"], float)
        if (friction < 0).any():
            raise InputError(f"The context 'friction' must be at least 0, got {friction.min():g}.")
        if not self.is_standard_task:
            task = np.asarray(context["task"])
            invalid_tasks = task[(task != 0) & (task != 1)]
            if invalid_tasks.size:
                raise InputError(f"The context 'task' must be 0 (walk) or 1 (jump), got {invalid_tasks[0]:g}.")
            self._jumping[env_indices] = task == 1
            self._ceiling[env_indices] = np.where(task == 1, np.inf, context["ceiling"])
        # Round float32 contexts: float32(9.81) differs from the model's value enough to diverge from Gymnasium.
        batch.expand("opt.gravity")[env_indices, 2] = -np.asarray(context["gravity"], float).round(6)
        # Scale every geom, because a contact uses the larger of its two frictions.
        batch.expand("geom_friction")[env_indices] = model.geom_friction * friction[:, None, None]
        strength = np.array([context[f"strength_{index}"] for index in range(model.nu)], float)
        batch.expand("actuator_gear")[env_indices] = model.actuator_gear * strength.T[:, :, None]
