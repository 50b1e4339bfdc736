"""Stages: the pure functions that make up a learner's update.

A learner writes its update once, as calls to a `Scheduler`. `TracingScheduler` turns these calls into one traceable
function, and `training.threaded_executor` runs each stage as its own compiled program, overlapping them on threads.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, Bool

from manyways.learners.metrics import Metrics

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class Stage(Generic[P, T]):
    """A pure function, and its jitted form. Compiler options apply only to the outermost jit, so both are needed."""

    def __init__(self, function: Callable[P, T], jit: Callable[[Callable[P, T]], Callable[..., T]] = jax.jit) -> None:
        self.function = function
        self.compiled = jit(function)


class Scheduler(Protocol):
    def run(self, stage: Stage[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `stage` and return its result."""

    def run_async(self, stage: Stage[P, tuple[T, U]], /, *args: P.args, **kwargs: P.kwargs) -> tuple[T, U]:
        """Start `stage`, which may run concurrently with whatever follows.

        The two results may be placeholders. They can be passed to another stage or to `wait`, directly or as a field
        of the learner state, or be returned as a metric.
        """

    def wait(self, value: T) -> T:
        """Return `value` with its placeholders replaced by their results."""

    def run_if(
        self, condition: Bool[ArrayLike, ""], update: Callable[[T], tuple[T, Metrics]], state: T
    ) -> tuple[T, Metrics]:
        """Return `update(state)` if `condition` is true, else `state` with metrics that are absent or zero."""


class TracingScheduler:
    """Calls each stage in order, so that the whole update can be traced by `jax.jit`."""

    def run(self, stage: Stage[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return stage.function(*args, **kwargs)

    def run_async(self, stage: Stage[P, tuple[T, U]], /, *args: P.args, **kwargs: P.kwargs) -> tuple[T, U]:
        return stage.function(*args, **kwargs)

    def wait(self, value: T) -> T:
        return value

    def run_if(
        self, condition: Bool[ArrayLike, ""], update: Callable[[T], tuple[T, Metrics]], state: T
    ) -> tuple[T, Metrics]:
        jitted_update = jax.jit(update)  # shares one trace between eval_shape and cond
        _, metric_shapes = jitted_update.eval_shape(state)
        zero_metrics = jax.tree.map(jnp.zeros_like, metric_shapes)
        return jax.lax.cond(condition, jitted_update, lambda state: (state, zero_metrics), state)


TRACING_SCHEDULER = TracingScheduler()
