"""Running a family live in a browser."""

import os
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Unpack

from pydantic import Field

from manyways.api.editing import edit_run
from manyways.api.env_comparison import describe_other_env
from manyways.api.env_overrides import EnvOverrides, build_task_with_overrides
from manyways.api.loading import FamilySource, load
from manyways.api.members import choose_member_episode_count
from manyways.api.process_settings import use_process_settings
from manyways.api.validation import EpisodeCount, Seed, validate_arguments
from manyways.config.schema import GODOT_ENV_NAME
from manyways.core.errors import InputError
from manyways.core.task import Task
from manyways.evaluation.evaluator import Evaluator, check_policy_compatibility
from manyways.evaluation.targeting import find_target_member
from manyways.policy.family import Family, Member
from manyways.storage.run_directory import RunDirectory
from manyways.viewer.controls import KeyBindings
from manyways.viewer.measurement import measure_latent
from manyways.viewer.panel import SharedSettings
from manyways.viewer.run_follower import RunFollower, wait_for_first_checkpoint
from manyways.viewer.session import Session
from manyways.viewer.style import Style
from manyways.viewer.viewer import Viewer

Port = Annotated[int, Field(ge=0, le=65535)]


@use_process_settings()
@validate_arguments
def play(
    run: FamilySource,
    *,
    members: Sequence[str] = (),
    keys: KeyBindings | None = None,
    port: Port = 0,
    browser: bool = True,
    block: bool = True,
    on_start: Callable[[str], object] | None = print,
    episodes: EpisodeCount | None = None,
    seed: Seed = 0,
    **overrides: Unpack[EnvOverrides],
) -> Viewer:
    """Serve a page on loopback that runs the family live, until a KeyboardInterrupt.

    Given a path, the page follows changes to the run, and "Save as member" stores through `edit_run`. Given a
    `Family`, it adds the member to that object and saves nothing.

    Args:
        members: The members of the first panels. The default is the first two.
        keys: Bindings for the person's agent, such as {"left": 2, "w": (1, 0.5)}: an option of the first action
            column, or a column and its raw value. The key "idle" sets the action when no key is held.
        port: 0 takes any free port.
        browser: Open the page in the default browser.
        block: If False, return at once and run on a background thread until `Viewer.close`.
        on_start: Receives the page's URL.
        episodes: Held-out episodes on which a saved member is measured. The default takes a few seconds.
    """
    if isinstance(run, str | os.PathLike):
        wait_for_first_checkpoint(RunDirectory(Path(run)))
    family = load(run)
    if not block and (overrides.get("env") or family.config["env"]) == GODOT_ENV_NAME:
        raise InputError("block=False is unsupported for godot, whose game stops when play returns. Use block=True.")
    stored_file = None if family is run else family.path
    task = build_task_with_overrides(family, overrides, "play")
    check_policy_compatibility(family.policy, task)
    other_env = describe_other_env(family, task, overrides)

    def save_member(shown_family: Family, name: str, style: Style) -> Member:
        with nullcontext(shown_family) if stored_file is None else edit_run(stored_file) as edited_family:
            if edited_family.compute_digest() != shown_family.compute_digest():
                raise InputError("The run's weights have just changed. Check the style again, then save it.")
            member = _measure_style(edited_family, task, style, episodes, seed)
            return edited_family.add(name, replace(member, measured_in=other_env))

    session = Session(SharedSettings(task, family, seed), members, keys or {})
    viewer = Viewer(session, None if stored_file is None else RunFollower(stored_file), save_member, port)
    try:
        if on_start:
            on_start(viewer.url)
        if browser:
            webbrowser.open(viewer.url)
    except BaseException:
        viewer.close()
        raise
    if block:
        with suppress(KeyboardInterrupt):
            viewer.run()
    else:
        viewer.start_thread(use_process_settings())
    return viewer


def _measure_style(family: Family, task: Task, style: Style, episode_count: int | None, seed: int) -> Member:
    episode_count = episode_count or choose_member_episode_count(family, task)
    with Evaluator(task, family.policy) as evaluator:
        if style.targets:
            return find_target_member(family, evaluator, style.targets, episode_count, seed)
        return measure_latent(family, evaluator, style.latent, episode_count, seed)
