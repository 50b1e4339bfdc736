"""One instance of a task, with the contexts, time limit and `info` that the Gymnasium and PettingZoo APIs share."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Shaped, UInt8

from manyways.adapters.wrapper_layers import list_wrapper_layers
from manyways.core.env import HostStep, View
from manyways.core.errors import InputError, make_unknown_name_error
from manyways.core.task import Task

_RENDER_MODE = "rgb_array"


class AgentStep(NamedTuple):
    obs: Shaped[np.ndarray, "..."]
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class SingleEnvRunner:
    def __init__(self, task: Task, render_mode: str | None) -> None:
        if render_mode not in (None, _RENDER_MODE):
            raise make_unknown_name_error("render mode", render_mode, [_RENDER_MODE])
        self.task = task
        self.metadata = {"name": task.name, "render_modes": [_RENDER_MODE], "render_fps": task.spec.fps}
        self._env = task.env_factory.open(1)
        self.assigned_context: dict[str, float] = {}  # these values replace the sampled ones
        self._step_count = 0
        self._visible_context: dict[str, float] | None = None

    def reset(self, rng: np.random.Generator) -> View:
        uniform = rng.random((1, len(self.task.ranges)))
        context = self.task.context_to_dict(self.task.scale_uniform_to_contexts(uniform))
        context |= {name: np.full(1, value, np.float32) for name, value in self.assigned_context.items()}
        self._step_count = 0
        self._visible_context = {name: float(context[name][0]) for name in self.task.visible}
        return self._env.reset(np.zeros(1, int), rng.integers(2**32, size=1), context)

    def step(self, actions: list[Any], active: Bool[np.ndarray, " agents"]) -> HostStep:
        if self._visible_context is None:
            raise InputError("Call reset before step.")
        space = self.task.spec.action_space
        action = np.array(actions, space.dtype).reshape(1, len(actions), *(space.shape or ()))
        if isinstance(space, spaces.Box):
            action = action.clip(space.low, space.high)
        elif isinstance(space, spaces.Discrete):
            for agent_action in actions:
                if not 0 <= agent_action < space.n:
                    raise InputError(f"The action {agent_action} is outside {space}.")
        self._step_count += 1
        return self._env.step(action, active[None])

    def get_obs(self, view: View, agent_index: int) -> Shaped[np.ndarray, "..."]:
        space = self.task.spec.observation_space
        return view.obs[0, agent_index].reshape(space.shape).astype(space.dtype)

    def get_context_info(self) -> dict[str, Any]:
        return {"context": dict(self._visible_context or {})}

    def get_agent_step(self, result: HostStep, agent_index: int) -> AgentStep:
        """Return one agent's part of the latest step's `result`, with the time limit applied."""
        outcome = result.outcome
        terminated = bool(outcome.terminated[0, agent_index])
        features = dict(zip(self.task.spec.features, outcome.features[0, agent_index].tolist(), strict=True))
        return AgentStep(
            obs=self.get_obs(result.view, agent_index),
            reward=float(outcome.reward[0, agent_index]),
            terminated=terminated,
            truncated=self._step_count >= self.task.max_steps and not terminated,
            info=features | self.get_context_info(),
        )

    def render(self) -> UInt8[np.ndarray, "height width 3"] | None:
        return self._env.render(0)

    def close(self) -> None:
        self._env.close()


def find_runner(env: object) -> SingleEnvRunner | None:
    """Return the runner behind a Gymnasium or PettingZoo view of a task, or None for any other environment."""
    attributes = getattr(list_wrapper_layers(env)[-1], "__dict__", {})
    return next((value for value in attributes.values() if isinstance(value, SingleEnvRunner)), None)


def set_runner_context(name: str, env: object, value: float) -> None:
    runner = find_runner(env)
    assert runner is not None
    runner.assigned_context[name] = value
