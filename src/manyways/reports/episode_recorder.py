"""Runs one episode of a latent for rendering. Every episode has the same initial state."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, UInt8

from manyways.core.task import Task
from manyways.evaluation.evaluator import Evaluator
from manyways.numerics.seeding import derive_seed
from manyways.policy.policy import Policy
from manyways.rollout.state import RolloutState

_RECORDING_SEED = (15,)
_TARGET_FPS = 20


class FrameState(NamedTuple):
    rollout_state: RolloutState
    features: Float[np.ndarray, " features"] | None  # the mean since the previous frame; None in the first frame


def get_steps_per_frame(task: Task) -> int:
    return 1 if task.spec.turn_based else max(round(task.spec.fps / _TARGET_FPS), 1)


class EpisodeRecorder:
    """The latent controls every agent, except in a zero-sum game, where it plays against a fixed opponent."""

    def __init__(self, task: Task, policy: Policy) -> None:
        steps_per_frame = get_steps_per_frame(task)
        self.task = task
        self.fps = task.spec.fps / steps_per_frame
        self._evaluator = Evaluator(task, policy, max_num_envs=1, chunk_steps=steps_per_frame)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._evaluator.close()

    def iterate_frames(self, latent: Float[np.ndarray, " latent"]) -> Iterator[FrameState]:
        evaluator = self._evaluator
        collector = evaluator.get_collector(1)
        num_envs = collector.num_envs  # more than 1 only for a user-supplied vector environment
        controlled_count = 1 if self.task.spec.rewards == "zero-sum" else self.task.spec.agents
        is_controlled = np.arange(self.task.spec.agents) < controlled_count
        population = evaluator.sample_population(num_envs, _RECORDING_SEED)
        state = collector.start(
            evaluator.multi_policy,
            np.full(num_envs, derive_seed(*_RECORDING_SEED)),
            evaluator.sample_contexts(1, _RECORDING_SEED).repeat(num_envs, 0),
            population.replace_where(is_controlled, evaluator.assign_policy(0, latent)),
            np.arange(num_envs) == 0,
        )
        yield FrameState(state, None)
        for next_state, steps in evaluator.iterate_chunks(collector, state, _RECORDING_SEED):
            alive = np.asarray(steps.alive)[:, :controlled_count]
            features = np.asarray(steps.features)[:, :controlled_count][alive]
            yield FrameState(next_state, features.mean(0) if len(features) else None)

    def render(self, frame: FrameState) -> UInt8[np.ndarray, "height width 3"] | None:
        """Render `frame`. A Python environment renders its current state, so pass the frame yielded last."""
        return self._evaluator.get_collector(1).render(frame.rollout_state)
