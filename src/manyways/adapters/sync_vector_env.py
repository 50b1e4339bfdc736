"""The base of the Gymnasium and PettingZoo adapters: a list of Python environments stepped in one process."""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import gymnasium
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt8

from manyways.adapters.action_masks import MaskMethod, MaskReader, get_first_legal_action
from manyways.adapters.context_setters import ContextSetter
from manyways.adapters.features import FeatureReader
from manyways.adapters.ignored_keys import remove_ignored_keys
from manyways.adapters.result_validation import StepBatch, read_success
from manyways.adapters.wrapper_layers import list_wrapper_layers
from manyways.core.action_layout import ActionLayout
from manyways.core.env import ArrayTree, Context, HostStep, HostVectorEnv, Outcome, Spec, View
from manyways.core.errors import wrap_env_errors
from manyways.core.headless_rendering import use_headless_rendering
from manyways.core.observation_layout import ObsLayout

_MAX_PROBE_STEPS = 15
_MAX_PROBE_SECONDS = 0.05

SlotIndex = tuple[int, int]  # (batch index, agent index)


@dataclass(frozen=True)
class PythonEnvSource:
    """How to construct a Python environment, read its features and set its contexts."""

    name: str
    make_env: Callable[[], Any]
    feature_reader: FeatureReader
    setters: Mapping[str, ContextSetter]
    ignore_keys: tuple[str, ...] = ()
    mask_reader: MaskReader = field(default_factory=MaskReader)


class ProbeResult(NamedTuple):
    spec: Spec
    step_seconds: float
    declared_space: gymnasium.Space  # of the observation, with the ignored keys


@dataclass(frozen=True)
class StepBuffers:
    """The arrays that one `reset` or `step` fills in place."""

    obs: Shaped[np.ndarray, "batch agents obs"]
    alive: Bool[np.ndarray, "batch agents"]
    mask: Bool[np.ndarray, "batch agents options"] | None
    reward: Float[np.ndarray, "batch agents"]
    terminated: Bool[np.ndarray, "batch agents"]
    truncated: Bool[np.ndarray, "batch agents"]
    features: Float[np.ndarray, "batch agents features"]
    success: Float[np.ndarray, "batch agents"]

    @classmethod
    def allocate(cls, spec: Spec, obs: ObsLayout, actions: ActionLayout, batch_size: int) -> Self:
        shape = (batch_size, spec.agents)
        return cls(
            obs=np.zeros((*shape, obs.size), obs.dtype),
            alive=np.zeros(shape, bool),
            mask=np.ones((*shape, sum(actions.choices)), bool) if spec.masked else None,
            reward=np.zeros(shape, np.float32),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            features=np.zeros((*shape, len(spec.features)), np.float32),
            success=np.full(shape, np.nan, np.float32),
        )

    @property
    def view(self) -> View:
        return View(self.obs, self.alive, self.mask)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.reward, self.terminated, self.features, self.truncated, self.success)


class SyncHostVectorEnv(HostVectorEnv):
    def __init__(self, source: PythonEnvSource, spec: Spec, envs: list[Any]) -> None:
        self.source = source
        self.spec = spec
        self.envs = envs
        self.num_envs = len(envs)
        self.obs_layout = ObsLayout.from_space(spec.observation_space, "observation")
        self.action_layout = ActionLayout.from_space(spec.action_space, "action")

    @classmethod
    def open(cls, source: PythonEnvSource, spec: Spec, num_envs: int) -> Self:
        envs = []
        with ExitStack() as on_failure, wrap_env_errors(source.name, "its constructor"):
            for _ in range(num_envs):
                envs.append(source.make_env())
                on_failure.callback(close_env, envs[-1])
            on_failure.pop_all()
        return cls(source, spec, envs)

    @classmethod
    def probe(cls, source: PythonEnvSource, env: Any) -> ProbeResult:
        """Step `env` a few times, to find its feature names, whether it has masks, and the duration of a step."""
        with wrap_env_errors(source.name, "reset"):
            spec = cls.infer_spec(env)
            declared_space = spec.observation_space
            has_choices = bool(ActionLayout.from_space(spec.action_space, "action").choices)
        observation_space = remove_ignored_keys(declared_space, source.ignore_keys)
        spec = replace(spec, observation_space=observation_space, masked=has_choices)
        vector_env = cls(source, spec, [env])
        view = vector_env.reset(np.zeros(1, int), np.zeros(1, int), {})
        durations: list[float] = []
        for _ in range(_MAX_PROBE_STEPS):
            action = get_first_legal_action(vector_env.action_layout, view)
            start_time = time.perf_counter()
            view, outcome = vector_env.step(action, np.asarray(view.alive))
            durations.append(time.perf_counter() - start_time)
            assert outcome.truncated is not None
            view = view._replace(alive=view.alive & ~outcome.terminated & ~outcome.truncated)
            if sum(durations) >= _MAX_PROBE_SECONDS or not view.alive.any():
                break
        spec = replace(spec, features=source.feature_reader.names, masked=source.mask_reader.has_seen_mask)
        return ProbeResult(spec, float(np.median(durations)), declared_space)

    @classmethod
    @abstractmethod
    def infer_spec(cls, env: Any) -> Spec:
        """Return the spec of `env`, without features, contexts or masks."""

    @abstractmethod
    def reset_env(self, env: Any, seed: int, buffers: StepBuffers, batch_index: int) -> None:
        """Reset one instance, and write its view to `buffers` at `batch_index`."""

    @abstractmethod
    def step_envs(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"], buffers: StepBuffers) -> None:
        """Step every instance that has an active agent, and write the results to `buffers`."""

    def reset(self, env_indices: Int[np.ndarray, " batch"], seeds: Int[np.ndarray, " batch"], context: Context) -> View:
        buffers = StepBuffers.allocate(self.spec, self.obs_layout, self.action_layout, len(env_indices))
        with wrap_env_errors(self.source.name, "reset"):
            for batch_index, env_index in enumerate(env_indices):
                env = self.envs[env_index]
                if context:
                    self.apply_context(env, {name: float(values[batch_index]) for name, values in context.items()})
                self.reset_env(env, int(seeds[batch_index]), buffers, batch_index)
        return buffers.view

    def step(self, action: ArrayTree, active: Bool[np.ndarray, "envs agents"]) -> HostStep:
        buffers = StepBuffers.allocate(self.spec, self.obs_layout, self.action_layout, self.num_envs)
        if active.any():  # one worker's episodes may all end before another's
            with wrap_env_errors(self.source.name, "step"):
                self.step_envs(action, active, buffers)
        return HostStep(buffers.view, buffers.outcome)

    def apply_context(self, env: Any, context: Mapping[str, float]) -> None:
        for name, value in context.items():
            self.source.setters[name](env, value)

    def close(self) -> None:
        with ExitStack() as stack:  # closes every instance, even if one of them raises
            for env in self.envs:
                stack.callback(close_env, env)

    def render(self, env_index: int) -> UInt8[np.ndarray, "height width 3"] | None:
        env = self.envs[env_index]
        if "rgb_array" not in get_metadata(env).get("render_modes", ()):
            return None
        # The user's constructor may take no `render_mode`, and environments read the attribute when they render.
        # Several PettingZoo games read it from a simulator that their unwrapped environment holds.
        base_env, *simulators = list_wrapper_layers(getattr(env, "unwrapped", env))
        for layer in [base_env, *(simulator for simulator in simulators if "render_mode" in dir(simulator))]:
            with suppress(AttributeError):  # a wrapper's read-only property
                layer.render_mode = "rgb_array"
        with use_headless_rendering():
            return env.render()

    def write_mask(
        self, buffers: StepBuffers, slot: SlotIndex, obs: object, info: Mapping[str, Any], method: MaskMethod = None
    ) -> None:
        if buffers.mask is not None:
            buffers.mask[slot] = self.source.mask_reader.read_mask(self.action_layout, obs, info, method)

    def write_outcomes(
        self, buffers: StepBuffers, slots: tuple[np.ndarray | int, np.ndarray | int], batch: StepBatch
    ) -> None:
        buffers.reward[slots] = batch.reward
        buffers.terminated[slots] = batch.terminated
        buffers.truncated[slots] = batch.truncated
        if any(batch.infos):
            buffers.success[slots] = list(map(read_success, batch.infos))

    def write_features(
        self, buffers: StepBuffers, slot: SlotIndex, obs: object, action: object, info: Mapping[str, Any]
    ) -> None:
        features = self.source.feature_reader.compute_features(obs, action, info)
        if self.spec.features:  # empty during `probe`, which calls the reader only to find the names
            buffers.features[slot] = features


def get_metadata(env: object) -> Mapping[str, Any]:
    return getattr(env, "metadata", None) or {}


def close_env(env: Any) -> None:
    if hasattr(env, "close"):  # a PettingZoo environment is recognized by duck typing, and may have none
        env.close()
