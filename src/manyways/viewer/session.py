"""The state that every open page shows, and the commands that change it."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack

from manyways.core.env import HostVectorEnv
from manyways.core.errors import InputError, make_unknown_name_error
from manyways.policy.family import Family
from manyways.viewer import commands
from manyways.viewer.controls import HumanPlayer, KeyBindings, build_control_scheme
from manyways.viewer.panel import Panel, SharedSettings
from manyways.viewer.rendering import open_instance
from manyways.viewer.style import (
    Style,
    choose_unused_style,
    find_target_style,
    get_member_style,
    set_latent_axes,
    transfer_style,
)

MAX_PANEL_COUNT = 6
_DEFAULT_PANEL_COUNT = 2
_MAX_FPS_FOR_WAITING = 10  # discrete games at most this fast are grid games, which a person plays move by move


class Session:
    """Holds environment instances, so one thread must make all the calls after the constructor."""

    def __init__(self, shared: SharedSettings, member_names: Sequence[str], keys: KeyBindings) -> None:
        self.shared = shared
        self.panels: list[Panel] = []
        self.max_panel_count = 1 if shared.task.fixed_num_envs else MAX_PANEL_COUNT
        if len(member_names) > self.max_panel_count:
            raise InputError(
                f"members must have at most {self.max_panel_count} names for {shared.task.name}; "
                f"got {len(member_names)}."
            )
        self._initial_styles = [get_member_style(shared.family, name) for name in member_names]
        while not member_names and len(self._initial_styles) < min(_DEFAULT_PANEL_COUNT, self.max_panel_count):
            self._initial_styles.append(choose_unused_style(shared.family, self._initial_styles))
        build_control_scheme(shared.task, 0, keys)  # validates `keys`
        self._keys = keys
        self._panel_ids = itertools.count()
        # A removed panel's instance stays open, because closing one pygame environment shuts down pygame for all.
        self._unused_envs: list[HostVectorEnv] = []
        self._exit_stack = ExitStack()

    def open(self) -> None:
        for style in self._initial_styles:
            self._open_panel(style)
        # The first step compiles, which would otherwise freeze the page just after its first frame.
        if not self.panels[0].episode.is_over:
            self.panels[0].step()
            self.panels[0].restart()

    def close(self) -> None:
        self._exit_stack.close()

    def get_panel(self, panel_id: int) -> Panel:
        for panel in self.panels:
            if panel.id == panel_id:
                return panel
        raise InputError(f"There is no panel with panel_id={panel_id}.")

    def restart(self) -> None:
        for panel in self.panels:
            panel.restart()

    def advance(self, seconds: float) -> bool:
        """Advance the panels by `seconds` of real time. Return whether any image may have changed."""
        # The other panels wait for the person's first input, so that a race starts evenly.
        panels = [panel for panel in self.panels if panel.is_waiting_for_start] or self.panels
        changes = [panel.advance(seconds * self.shared.speed) for panel in panels]
        return any(changes)

    def replace_family(self, family: Family) -> None:
        """Continue the running episodes with a later version of the family."""
        if family.policy.spec != self.shared.family.policy.spec:
            raise InputError("The run now holds a different network. Start the viewer again to see it.")
        self.shared.family = family
        for panel in self.panels:
            panel.style = transfer_style(panel.style, family)
            if panel.opponent not in family.members:
                panel.opponent = None
            if family.skill_calibration is None:
                panel.skill = None
            panel.apply_settings()

    def apply_command(self, command: commands.Command) -> None:
        match command:
            case commands.SetPlayback():
                self._set_playback(command)
            case commands.StepOnce():
                self.shared.is_paused = True
                for panel in self.panels:
                    panel.step_once()
            case commands.Restart():
                self.shared.seed += command.use_new_seed
                self.restart()
            case commands.SetContext():
                self._set_context(command.name, command.value)
            case commands.AddPanel():
                self._add_panel()
            case commands.RemovePanel():
                self._remove_panel(self.get_panel(command.panel_id))
            case commands.TakeControl():
                self._take_control(self.get_panel(command.panel_id), command.agent_index, command.waits_for_move)
            case commands.ReleaseControl():
                self._release_control()
            case commands.SetHeldControls():
                for panel in self.panels:
                    if panel.human:
                        panel.human.set_held_controls(command.control_indices)
            case _:
                self._edit_panel(self.get_panel(command.panel_id), command)

    def _edit_panel(self, panel: Panel, command: commands.PanelCommand) -> None:
        family = self.shared.family
        match command:
            case commands.SetMember():
                panel.style = get_member_style(family, command.name)
            case commands.SetTarget():
                targets = {**panel.style.targets, command.name: command.value}
                panel.style = find_target_style(
                    family, {name: value for name, value in targets.items() if value is not None}
                )
            case commands.SetLatentAxes():
                panel.style = Style(
                    set_latent_axes(family.latents, panel.style.latent, command.first_axis, command.values)
                )
            case commands.SetSkill():
                if command.skill is not None:
                    family.compute_handicap(panel.style.latent, command.skill)  # raises without a calibration
                panel.skill = command.skill
            case commands.SetOpponent():
                if command.name is not None and command.name not in family.members:
                    raise make_unknown_name_error("member", command.name, family.members)
                panel.opponent = command.name
        panel.apply_settings()

    def _set_playback(self, command: commands.SetPlayback) -> None:
        if command.is_paused is not None:
            self.shared.is_paused = command.is_paused
        if command.speed is not None:
            self.shared.speed = command.speed
        if command.is_deterministic is not None:
            self.shared.is_deterministic = command.is_deterministic
            for panel in self.panels:
                panel.apply_settings()

    def _set_context(self, name: str, value: float | None) -> None:
        ranges = self.shared.task.ranges
        if name not in ranges:
            raise make_unknown_name_error("context", name, ranges)
        low, high, is_integer = ranges[name]
        if value is None:
            self.shared.fixed_contexts.pop(name, None)
        elif low <= value <= high and (value.is_integer() or not is_integer):
            self.shared.fixed_contexts[name] = value
        else:
            expected = "an integer" if is_integer else "a number"
            raise InputError(f"The context {name!r} must be {expected} from {low:g} to {high:g}; got {value:g}.")
        self.restart()  # a Python environment receives its contexts only on reset

    def _add_panel(self) -> None:
        if len(self.panels) == self.max_panel_count:
            raise InputError(f"The viewer shows at most {self.max_panel_count} panels of {self.shared.task.name}.")
        self.restart()
        self._open_panel(choose_unused_style(self.shared.family, [panel.style for panel in self.panels]))

    def _open_panel(self, style: Style) -> None:
        if not self._unused_envs:
            self._unused_envs.append(open_instance(self.shared.task))
            self._exit_stack.callback(self._unused_envs[-1].close)
        self.panels.append(Panel(next(self._panel_ids), self._unused_envs.pop(), self.shared, style))

    def _remove_panel(self, panel: Panel) -> None:
        if len(self.panels) == 1:
            raise InputError("The last panel cannot be removed.")
        self.panels.remove(panel)
        self._unused_envs.append(panel.envs)

    def _take_control(self, panel: Panel, agent_index: int, waits_for_move: bool | None) -> None:
        task = self.shared.task
        if agent_index >= task.spec.agents:
            raise InputError(f"agent_index must be under {task.spec.agents}; got {agent_index}.")
        if waits_for_move is None:
            waits_for_move = not task.actions.continuous and task.spec.fps <= _MAX_FPS_FOR_WAITING
        self._release_control()
        scheme = build_control_scheme(task, agent_index, self._keys)
        panel.human = HumanPlayer(scheme, agent_index, waits_for_move or task.spec.turn_based)
        panel.apply_settings()
        self.shared.is_paused = False
        self.restart()

    def _release_control(self) -> None:
        for panel in self.panels:
            if panel.human:
                panel.human = None
                panel.apply_settings()
