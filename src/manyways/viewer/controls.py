"""The keys and buttons with which a person controls an agent, and the raw action that they produce."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float

from manyways.core.action_layout import ActionLayout
from manyways.core.errors import InputError
from manyways.core.task import Task

KeyBindings = Mapping[str, int | tuple[int, float]]  # key -> option of the first column, or (column, raw value)

_IDLE_KEY = "idle"
_ARROW_KEYS = ("up", "down", "left", "right")
_NAMED_KEYS = (*_ARROW_KEYS, "space", _IDLE_KEY)
_OPTION_KEYS = "0123456789"
_AXIS_KEYS = (("left", "right"), ("down", "up"), ("a", "d"), ("s", "w"), ("j", "l"), ("k", "i"))
_FARMWORLD_KEYS = {"mine": "m", "attack": "a", "wait": "space"}
_RACING_STEERING = 0.6  # full steering saturates the tires


class Control(NamedTuple):
    """While it is held, a control sets one column of the raw action: an option's index, or a value in [-1, 1]."""

    label: str
    key: str | None
    column: int
    value: float


@dataclass(frozen=True, eq=False)
class ControlScheme:
    layout: ActionLayout
    controls: Sequence[Control]
    idle_action: Float[np.ndarray, " action"]  # when no control is held

    def list_legal_controls(self, mask: Bool[np.ndarray, " options"] | None) -> list[int]:
        if mask is None:
            return list(range(len(self.controls)))
        choice_masks = self._split_mask(mask)
        return [
            index
            for index, control in enumerate(self.controls)
            if control.column >= len(choice_masks) or choice_masks[control.column][int(control.value)]
        ]

    def compute_action(
        self, control_indices: Sequence[int], mask: Bool[np.ndarray, " options"] | None
    ) -> Float[np.ndarray, " action"]:
        """Return a legal raw action. Of a choice's controls the last one counts; those of a continuous value add."""
        action = self.idle_action.copy()
        for column, choice_mask in enumerate([] if mask is None else self._split_mask(mask)):
            if not choice_mask[int(action[column])]:
                action[column] = choice_mask.argmax()
        legal_indices = set(self.list_legal_controls(mask))
        held_controls = [self.controls[index] for index in control_indices if index in legal_indices]
        for column in {control.column for control in held_controls}:
            values = [control.value for control in held_controls if control.column == column]
            action[column] = values[-1] if column < len(self.layout.choices) else np.clip(sum(values), -1, 1)
        return action

    def _split_mask(self, mask: Bool[np.ndarray, " options"]) -> list[Bool[np.ndarray, " choice_options"]]:
        return np.split(mask, np.cumsum(self.layout.choices)[:-1])


def build_control_scheme(task: Task, agent_index: int, keys: KeyBindings) -> ControlScheme:
    """Return the default controls of `task`, with the bindings in `keys` replacing theirs."""
    layout = task.actions
    controls, idle_option = _get_preset(task, agent_index) or (_list_generic_controls(layout), 0)
    idle_action = _get_neutral_action(layout)
    if layout.choices:
        idle_action[0] = idle_option
    for key, binding in keys.items():
        column, value = _validate_binding(layout, key, binding)
        if key == _IDLE_KEY:
            idle_action[column] = value
        else:
            controls = _bind_key(controls, Control(_format_label(layout, column, value), key, column, value))
    return ControlScheme(layout, controls, idle_action)


def _get_preset(task: Task, agent_index: int) -> tuple[list[Control], int] | None:
    """Return the controls of a known environment, and the option of its idle action."""
    name = task.name.partition("/")[0]
    choices = task.actions.choices
    if name == "racing":
        steering = [Control("Left", "left", 0, _RACING_STEERING), Control("Right", "right", 0, -_RACING_STEERING)]
        return [*steering, Control("Throttle", "up", 1, 1), Control("Brake", "down", 1, -1)], 0
    if name == "soccer":
        is_rotated = task.spec.agents == 2 and agent_index == 0  # player A's frame is rotated by 180 degrees
        directions = ("left", "right", "up", "down") if is_rotated else ("right", "left", "down", "up")
        return [*_list_named_controls(directions), Control("Stand", "space", 0, 4)], 4
    if name == "multigoal":
        return _list_named_controls(_ARROW_KEYS), 0
    if name == "farmworld" and (action_names := getattr(task.env_factory.jax_env, "actions", None)):
        return _list_named_controls(action_names), action_names.index("wait") if "wait" in action_names else 0
    if "cartpole" in name.lower() and choices == (2,):
        return _list_named_controls(("left", "right")), 0
    if re.search(r"LunarLander|:Lander$", task.name) and choices == (4,):
        rotation = [Control("Turn left", "left", 0, 1), Control("Turn right", "right", 0, 3)]
        return [rotation[0], Control("Thrust", "up", 0, 2), rotation[1], Control("Coast", "space", 0, 0)], 0
    return None


def _list_named_controls(names: Sequence[str]) -> list[Control]:
    return [Control(name.title(), _FARMWORLD_KEYS.get(name, name), 0, option) for option, name in enumerate(names)]


def _list_generic_controls(layout: ActionLayout) -> list[Control]:
    """Give the digit keys to the options of discrete choices, and a pair of keys to each continuous value."""
    option_keys = iter(_OPTION_KEYS)
    axis_keys = iter(_AXIS_KEYS)
    controls = []
    for column, option_count in enumerate(layout.choices):
        for option in range(option_count):
            controls.append(Control(_format_label(layout, column, option), next(option_keys, None), column, option))
    for column in range(len(layout.choices), layout.size):
        for value, key in zip((-1, 1), next(axis_keys, (None, None)), strict=True):
            controls.append(Control(_format_label(layout, column, value), key, column, value))
    return controls


def _format_label(layout: ActionLayout, column: int, value: float) -> str:
    if isinstance(layout.space, spaces.Discrete):
        return str(layout.space.start + int(value))
    return f"[{column}] = {value:g}"


def _get_neutral_action(layout: ActionLayout) -> Float[np.ndarray, " action"]:
    """Return the raw action with the first option of each choice, and each continuous value nearest to 0."""
    values = [np.zeros(len(layout.choices))]
    for _, part in layout.parts:
        if isinstance(part, spaces.Box):
            is_scaled = np.isfinite(part.low) & np.isfinite(part.high) & (part.low < part.high)
            low = np.where(is_scaled, part.low, -1).astype(np.float64).ravel()
            high = np.where(is_scaled, part.high, 1).astype(np.float64).ravel()
            values.append(np.clip((low + high) / (low - high), -1, 1))
    return np.concatenate(values).astype(np.float32)


def _validate_binding(layout: ActionLayout, key: str, binding: int | tuple[int, float]) -> tuple[int, float]:
    if key not in _NAMED_KEYS and (len(key) != 1 or key != key.lower() or key.isspace()):
        raise InputError(f"A key must be one lowercase character or one of {', '.join(_NAMED_KEYS)}; got {key!r}.")
    column, value = binding if isinstance(binding, tuple) else (0, binding)
    if column not in range(layout.size):
        raise InputError(f"The action column of the key {key!r} must be 0 to {layout.size - 1}; got {column}.")
    if column < len(layout.choices):
        if value not in range(layout.choices[column]):
            raise InputError(f"The option of the key {key!r} must be 0 to {layout.choices[column] - 1}; got {value:g}.")
    elif not -1 <= value <= 1:
        raise InputError(f"The value of the key {key!r} must be -1 to 1; got {value:g}.")
    return column, value


def _bind_key(controls: Sequence[Control], new_control: Control) -> list[Control]:
    """Move the key of `new_control` to the control with the same effect, or append `new_control` if there is none."""
    result = [control._replace(key=None) if control.key == new_control.key else control for control in controls]
    for index, control in enumerate(result):
        if (control.column, control.value) == (new_control.column, new_control.value):
            result[index] = control._replace(key=new_control.key)
            return result
    return [*result, new_control]


class HumanPlayer:
    """The input of the person who controls one agent."""

    def __init__(self, scheme: ControlScheme, agent_index: int, waits_for_move: bool) -> None:
        self.scheme = scheme
        self.agent_index = agent_index
        self.waits_for_move = waits_for_move  # otherwise only the first step of an episode waits
        self._held_indices: list[int] = []
        self._pressed_indices: list[int] = []  # since the last step, so that a tap between two steps counts

    def set_held_controls(self, control_indices: Sequence[int]) -> None:
        control_count = len(self.scheme.controls)
        if any(index >= control_count for index in control_indices):
            raise InputError(f"A control index must be under {control_count}; got {max(control_indices)}.")
        self._pressed_indices += [index for index in control_indices if index not in self._held_indices]
        self._held_indices = list(control_indices)

    def has_legal_press(self, mask: Bool[np.ndarray, " options"] | None) -> bool:
        return not set(self._pressed_indices).isdisjoint(self.scheme.list_legal_controls(mask))

    def clear_presses(self) -> None:
        self._pressed_indices = []

    def compute_action(self, mask: Bool[np.ndarray, " options"] | None) -> Float[np.ndarray, " action"]:
        indices = dict.fromkeys([*self._held_indices, *self._pressed_indices])
        return self.scheme.compute_action(list(indices), mask)
