"""Opens an environment instance for a panel, and renders it as a JPEG, also between two steps."""

import io

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree, UInt8
from PIL import Image

from manyways.adapters.jax_to_host import JaxToHostAdapter
from manyways.core.env import Context, HostStep, HostVectorEnv, View
from manyways.core.task import Task

_MAX_IMAGE_SIZE = 800  # pixels
_JPEG_QUALITY = 90


class InterpolatingAdapter(JaxToHostAdapter):
    """One instance of an environment with `spec.interpolate_frames`, which can be drawn between its last two states."""

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        view = super().reset(env_indices, seeds, context)
        self._previous_state = self._latest_state = jax.device_get(self._states[0])
        return view

    def step(self, action: PyTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        result = super().step(action, active)
        self._previous_state = self._latest_state
        self._latest_state = jax.device_get(self._states[0])
        return result

    def render_between_steps(self, fraction: float) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.draw(interpolate_states(self._previous_state, self._latest_state, fraction), self._contexts[0])


def interpolate_states(previous: PyTree, latest: PyTree, fraction: float) -> PyTree:
    """Interpolate the floating-point arrays linearly. The others keep their value in `latest`."""

    def interpolate_leaf(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return start + fraction * (end - start) if np.issubdtype(end.dtype, np.floating) else end

    return jax.tree.map(interpolate_leaf, previous, latest)


def open_instance(task: Task) -> HostVectorEnv:
    factory = task.env_factory
    if task.spec.interpolate_frames and factory.jax_env is not None:
        return InterpolatingAdapter(factory.jax_env, factory.spec, 1)
    return factory.open(factory.fixed_num_envs or 1)


def render_jpeg(envs: HostVectorEnv, fraction: float) -> bytes | None:
    """Render the first instance, at `fraction` of its latest step if it can be interpolated. None if unsupported."""
    pixels = envs.render_between_steps(fraction) if isinstance(envs, InterpolatingAdapter) else envs.render(0)
    if pixels is None:
        return None
    image = Image.fromarray(np.asarray(pixels, np.uint8)).convert("RGB")
    image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
