"""The interface of a learner: `init`, a behavior policy, and a pure `update`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from manyways.core.action_layout import ActionLayout
from manyways.core.config_base import Settings
from manyways.core.errors import InputError
from manyways.core.method import Lens, Method, Setup
from manyways.core.task import Task
from manyways.core.transition import BehaviorPolicy, Transition
from manyways.learners.metrics import Metrics
from manyways.learners.replay_buffer import ReplayBuffer
from manyways.learners.stages import TRACING_SCHEDULER, Scheduler
from manyways.learners.value_streams import ValueStreams
from manyways.numerics.array_types import AnyArray
from manyways.policy.policy import Policy

Seed = UInt32[Array, ""] | np.uint32


class TrainingProgress(NamedTuple):
    iteration: Int[AnyArray, ""]
    fraction: Float[AnyArray, ""]  # of the step or time budget, from 0 to 1


class LearnerSettings(Settings):
    envs: int
    rollout: int


SettingsT = TypeVar("SettingsT", bound=LearnerSettings)
StateT = TypeVar("StateT")  # a named tuple with at least the fields `policy` and `statistics`


class Learner(ABC, Generic[SettingsT, StateT]):
    """An RL algorithm. An instance holds only constants; everything that training changes is in its state.

    Args:
        settings: the learner's table of the config.
        method: the diversity method, whose hooks the update calls.
        setup: the run's constants.
        from_trained_policy: whether the initial policy comes from an earlier run.
    """

    name: ClassVar[str]  # the value of `learner` in a config, and the key of its table
    is_off_policy: ClassVar[bool] = False
    squashes_actions: ClassVar[bool] = False
    # The state fields that a warm start copies from the earlier run's checkpoint, each with its name in messages.
    inherited_fields: ClassVar[Mapping[str, str]]

    def __init__(self, settings: SettingsT, method: Method, setup: Setup, from_trained_policy: bool = False) -> None:
        self.settings = settings
        self.method = method
        self.setup = setup
        self.from_trained_policy = from_trained_policy
        self.streams = ValueStreams(method, setup)

    @classmethod
    @abstractmethod
    def get_config_defaults(cls, task: Task) -> dict[str, Any]:
        """Return this learner's defaults for `task`, in the shape of a config."""

    @classmethod
    def supports_actions(cls, actions: ActionLayout) -> bool:
        return True

    @classmethod
    def check_compatibility(cls, settings: SettingsT, task: Task, num_devices: int) -> None:
        """Raise InputError if this learner cannot train on `task` with `settings` and `num_devices`."""
        if task.fixed_num_envs not in (None, settings.envs):
            raise InputError(
                f"{task.name} {task.env_factory.fixed_num_envs_reason}, so {cls.name}.envs must "
                f"be {task.fixed_num_envs}; got {settings.envs}."
            )
        if num_devices > 1 and not task.env_factory.is_jittable:
            raise InputError(
                f"devices={num_devices} requires a JAX environment, but {task.name} is a Python environment. "
                "Set devices=1, and use `workers` for multiprocessing."
            )
        check_divisible_by_devices(f"{cls.name}.envs", settings.envs, num_devices)

    @abstractmethod
    def init(self, policy: Policy, rng: np.random.Generator, rollout_shapes: Transition) -> StateT:
        """Return the initial state. `rollout_shapes` has the shape and dtype of each field of a rollout."""

    @abstractmethod
    def get_behavior_policy(self, state: StateT, progress: TrainingProgress) -> BehaviorPolicy:
        """Return the policy that collects the rollout for the next `update`."""

    @abstractmethod
    def update(
        self,
        state: StateT,
        rollout: Transition,
        seed: Seed,
        progress: TrainingProgress,
        scheduler: Scheduler = TRACING_SCHEDULER,
    ) -> tuple[StateT, Metrics]:
        """Learn from `rollout` [time, slot]. With the default scheduler this is a pure, jittable function.

        `rollout` and the fields of `state` may be placeholders (see `Scheduler.run_async`), so only stages read them.
        Each stage derives its PRNG key from `seed`, which is cheaper to pass to a compiled call than a key is.
        """

    @abstractmethod
    def build_lens(self, state: StateT) -> Lens:
        """Return the context that the method's hooks receive."""

    def detach_replay(self, state: StateT) -> tuple[StateT, ReplayBuffer | None]:
        """Split off the replay buffer, which a compiled call would copy unless it is a donated argument."""
        return state, None

    def attach_replay(self, state: StateT, replay: ReplayBuffer | None) -> StateT:
        return state


def check_divisible_by_devices(key: str, size: int, num_devices: int) -> None:
    if size % num_devices:
        raise InputError(f"{key} must be divisible by devices={num_devices}; got {size}.")


def compute_default_rollout_size(task: Task, num_slots: int, min_envs: int, num_steps: int) -> dict[str, int]:
    """Return `envs` and `rollout` for about `num_slots` agent slots and `num_steps` agent steps in an iteration."""
    return {
        "envs": task.fixed_num_envs or max(num_slots // task.spec.agents, min_envs),
        "rollout": math.ceil(num_steps / (task.fixed_num_envs or num_slots)),
    }
