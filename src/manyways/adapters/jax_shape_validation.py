"""Validation of the types, shapes and dtypes that a compiled environment returns. It traces, and compiles nothing."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import PyTree

from manyways.core.action_layout import ActionLayout
from manyways.core.env import Context, Env, Outcome, Spec, View
from manyways.core.errors import InputError, wrap_env_errors
from manyways.core.observation_validation import format_key_path, format_value, get_leaf, has_compatible_shape
from manyways.core.space_layout import iterate_leaf_spaces

Shape = tuple[int, ...]


def validate_jax_shapes(name: str, env: Env) -> None:
    """Raise EnvError, naming the field, unless `reset`, `view` and `step` return what `env.spec` declares."""
    with wrap_env_errors(name, "its spec"):
        spec = env.spec
        if not isinstance(spec, Spec):
            raise InputError(f"`spec` is {format_value(spec)}; expected a manyways.Spec.")
        actions = ActionLayout.from_space(spec.action_space, "action")

    def trace(operation: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        context = {key: jax.ShapeDtypeStruct((), jnp.float32) for key in spec.contexts}
        with wrap_env_errors(name, operation):
            return jax.eval_shape(function, context, *arguments)

    def reset(context: Context) -> PyTree:
        return env.reset(jax.random.key(0), context)

    def view(context: Context, state: PyTree) -> None:
        _validate_view(env.view(state), spec, sum(actions.choices))

    def step(context: Context, state: PyTree) -> None:
        action = actions.decode(jnp.zeros((spec.agents, actions.size)))
        result = env.step(state, action, jnp.zeros(spec.noise), context)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Outcome)):
            raise InputError(f"`step` must return (state, manyways.Outcome); got {_describe_value(result)}.")
        _validate_next_state(state, result[0])
        _validate_outcome(result[1], spec)

    initial_state = trace("reset", reset)
    trace("view", view, initial_state)
    trace("step", step, initial_state)


def validate_observation_shapes(obs: PyTree, space: spaces.Space, agent_count: int) -> None:
    for keys, leaf_space in iterate_leaf_spaces(space):
        if leaf_space.dtype is None or leaf_space.dtype.kind == "U":  # never flattened
            continue
        leaf = get_leaf(obs, keys)
        shape = getattr(leaf, "shape", ())
        if shape[:1] != (agent_count,) or not has_compatible_shape(shape[1:], leaf_space.shape):
            raise InputError(
                f"{format_key_path(keys)} is {_describe_value(leaf)}; expected shape "
                f"{(agent_count, *leaf_space.shape)}: an axis for the agents, then the shape of {leaf_space}."
            )


def _validate_view(view: object, spec: Spec, option_count: int) -> None:
    if not isinstance(view, View):
        raise InputError(f"`view` must return a manyways.View; got {_describe_value(view)}.")
    validate_observation_shapes(view.obs, spec.observation_space, spec.agents)
    _validate_array("View.alive", view.alive, [(spec.agents,)], is_flag=True)
    if spec.turn_based:
        _validate_array("View.acting", view.acting, [(spec.agents,)], is_flag=True)
    if spec.masked or view.mask is not None:
        _validate_array("View.mask", view.mask, [(spec.agents, option_count)])


def _validate_outcome(outcome: Outcome, spec: Spec) -> None:
    shapes = [(spec.agents,), (1,)]  # one value applies to every agent
    _validate_array("Outcome.reward", outcome.reward, shapes)
    _validate_array("Outcome.terminated", outcome.terminated, shapes, is_flag=True)
    if outcome.truncated is not None:
        _validate_array("Outcome.truncated", outcome.truncated, shapes, is_flag=True)
    # A `spec` that names no features leaves their number free, because they are not read.
    feature_count = len(spec.features) or math.prod(getattr(outcome.features, "shape", ())[1:])
    _validate_array("Outcome.features", outcome.features, [(spec.agents, feature_count)])


def _validate_next_state(state: PyTree, next_state: PyTree) -> None:
    """`lax.scan` requires the same structure, shapes and dtypes."""
    structure: object = jax.tree.structure(state)
    next_structure: object = jax.tree.structure(next_state)
    if structure != next_structure:
        raise InputError(f"`step` returned a state with {next_structure}; `reset` returned {structure}.")
    for (path, leaf), next_leaf in zip(jax.tree.leaves_with_path(state), jax.tree.leaves(next_state), strict=True):
        next_array = jnp.asarray(next_leaf)
        if (next_array.shape, next_array.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(
                f"`step` returned state{jax.tree_util.keystr(path)} as {_describe_value(next_array)}; expected "
                f"{_describe_value(leaf)}, as `reset` returned."
            )


def _validate_array(field_name: str, value: Any, shapes: Collection[Shape], is_flag: bool = False) -> None:
    """The first of `shapes` is the one that the message recommends."""
    if getattr(value, "shape", None) in shapes and (value.dtype == bool or not is_flag):
        return
    expected = f"{'a bool' if is_flag else 'an'} array of shape {next(iter(shapes))}"
    raise InputError(f"{field_name} is {_describe_value(value)}; expected {expected}, with the agents on axis 0.")


def _describe_value(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of {value.dtype} with shape {value.shape}"
    return (
        f"a {type(value).__name__} of length {len(value)}" if isinstance(value, tuple | list) else format_value(value)
    )
