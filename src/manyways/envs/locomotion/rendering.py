"""Offscreen rendering of a robot, without a display."""

import importlib
import warnings
from typing import Any

import mujoco
import numpy as np
from jaxtyping import Float, UInt8

from manyways.core.headless_rendering import get_headless_backend
from manyways.envs.locomotion.robots import RobotModel

WIDTH = 320
HEIGHT = 240


class Camera:
    """A side view that tracks the torso. It modifies `model`, so pass a copy that the simulation does not use."""

    def __init__(self, model: Any, robot: RobotModel) -> None:
        self.model = model
        self.data = mujoco.MjData(model)
        ground = model.geom("floor")
        ground.size[:2] = 0  # infinite plane: a fast policy leaves the default 40 m
        material = model.material(ground.matid[0])
        material.texrepeat[:] = 1
        model.mat_texuniform[material.id] = True
        # Multisampling, reflections and shadows are slow on a software renderer.
        material.reflectance[:] = 0
        model.vis.quality.offsamples = 0
        model.vis.quality.shadowsize = 0
        self.scene = mujoco.MjvScene(model, 100)
        self.view = mujoco.MjvCamera()
        self.view.distance, self.view.elevation, self._look_at_height = robot.camera
        self._gl: Any = None
        try:
            gl = _import_gl_backend().GLContext(WIDTH, HEIGHT)
            gl.make_current()
            self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
            self._gl = gl
        except Exception as error:  # GL backends raise different types, and rendering must not abort a run
            warnings.warn(
                f"MuJoCo cannot render on this machine ({error}). On Debian: apt install libegl1 libgl1-mesa-dri",
                stacklevel=2,
            )

    def render(self, qpos: Float[np.ndarray, " qpos"], ceiling: float) -> UInt8[np.ndarray, "height width 3"] | None:
        if self._gl is None:
            return None
        self.data.qpos[:] = qpos
        mujoco.mj_forward(self.model, self.data)
        x, y, z = self.data.xpos[1]
        self.view.lookat[:] = x, y, max(self._look_at_height, z - 0.8)
        categories = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(self.model, self.data, mujoco.MjvOption(), None, self.view, categories, self.scene)
        # A disk under the torso replaces the shadow, to show whether the robot is airborne.
        self._add_geom(mujoco.mjtGeom.mjGEOM_CYLINDER, [0.3, 0.002, 0.0], [x, y, 0.0], [0.3, 0.35, 0.45, 0.8])
        if np.isfinite(ceiling):
            self._add_geom(mujoco.mjtGeom.mjGEOM_BOX, [3.0, 0.012, 0.012], [x, y, ceiling], [1.0, 0.2, 0.2, 1.0])
        pixels = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, WIDTH, HEIGHT)
        self._gl.make_current()
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(viewport, self.scene, self._context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels[::-1].copy()

    def close(self) -> None:
        if self._gl is not None:
            self._gl.make_current()
            self._context.free()
            self._gl.free()
            self._gl = None

    def _add_geom(self, geom_type: Any, size: list[float], center: list[float], rgba: list[float]) -> None:
        geom = self.scene.geoms[self.scene.ngeom]
        rotation = np.eye(3).ravel()
        mujoco.mjv_initGeom(geom, geom_type, np.array(size), np.array(center), rotation, np.array(rgba, np.float32))
        self.scene.ngeom += 1


def _import_gl_backend() -> Any:
    # MuJoCo selected a backend at import time, and that backend may need a display.
    backend = get_headless_backend()
    return importlib.import_module(f"mujoco.{backend}") if backend else mujoco
