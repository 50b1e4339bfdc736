"""The viewer's main loop: apply commands, follow the run, step the panels in real time, and publish frames."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Self

from manyways.core.errors import EnvError, InputError
from manyways.evaluation.statistics import DEFAULT_FLOOR
from manyways.policy.family import Family, Member
from manyways.viewer.commands import Command, SaveMember, SetHeldControls
from manyways.viewer.page_data import describe_results, describe_session, encode_frame
from manyways.viewer.run_follower import POLL_INTERVAL_SECONDS, RunFollower
from manyways.viewer.server import ViewerServer
from manyways.viewer.session import Session
from manyways.viewer.style import Style

MemberSaver = Callable[[Family, str, Style], Member]  # measures a style of the family, and stores it under a name

_FRAME_INTERVAL_SECONDS = 1 / 60
_MAX_CATCH_UP_SECONDS = 0.25  # after a longer delay, such as a compilation, the episodes continue where they were


class Viewer:
    """A running viewer. As a context manager, it stops on exit.

    Attributes:
        url: the page's address, with its token.
        saved_members: the members that "Save as member" has added, by name.
    """

    def __init__(self, session: Session, follower: RunFollower | None, save_member: MemberSaver, port: int) -> None:
        self._session = session
        self._follower = follower
        self._save_member = save_member
        self._server = ViewerServer(port)
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_training = False
        self._is_state_stale = True
        self._is_frame_stale = True
        self.url = self._server.url
        self.saved_members: dict[str, Member] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def run(self) -> None:
        """Run on the calling thread until `close`. Some graphics libraries work only on the main thread."""
        with closing(self._server), closing(self._session):
            self._session.open()
            now = frame_time = poll_time = time.perf_counter()
            while not self._stop_event.wait(max(now + _FRAME_INTERVAL_SECONDS - time.perf_counter(), 0)):
                now = time.perf_counter()
                for _ in range(self._server.commands.qsize()):
                    self._apply_command(self._server.commands.get())
                if now >= poll_time:
                    poll_time = now + POLL_INTERVAL_SECONDS
                    self._follow_run()
                if self._server.is_frame_requested:
                    self._advance_panels(min(now - frame_time, _MAX_CATCH_UP_SECONDS))
                    frame_time = now
                self._publish_changes()

    def start_thread(self, context: AbstractContextManager[None]) -> None:
        """Call `run` inside `context` on a new thread."""

        def run_in_context() -> None:
            with context:
                self.run()

        self._thread = threading.Thread(target=run_in_context, name="viewer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the server and close the environments. A measurement in progress finishes first."""
        self._stop_event.set()
        if self._thread is None:
            self._server.close()
        else:
            self._thread.join()

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        """Show invalid input and environment failures on the page instead of stopping."""
        try:
            yield
        except (InputError, OSError) as error:
            self._server.publish_notice(str(error), "error")
            self._session.shared.is_paused |= isinstance(error, EnvError)
            self._is_state_stale = True

    def _apply_command(self, command: Command) -> None:
        self._is_state_stale |= not isinstance(command, SetHeldControls)
        with self._report_errors():
            if isinstance(command, SaveMember):
                self._save_panel_style(command.panel_id, command.name.strip())
            else:
                self._session.apply_command(command)

    def _save_panel_style(self, panel_id: int, name: str) -> None:
        session = self._session
        family = session.shared.family
        panel = session.get_panel(panel_id)
        family.check_new_name(name)
        self._publish_state(is_saving=True)
        try:
            member = self._save_member(family, name, panel.style)
        except Exception:
            self._publish_state(is_saving=False)  # before the error's notice, so that the page accepts a retry at once
            raise
        finally:
            if session.shared.task.fixed_num_envs:  # the measurement has used the panel's instance
                session.restart()
        self.saved_members[name] = member
        self._follow_run()
        panel.style = Style(member.latent, name, panel.style.targets)
        panel.apply_settings()

        floor = family.config["quality"] or DEFAULT_FLOOR
        is_under_floor = member.quality is not None and member.quality < floor
        sentences = [f"Saved {name!r}." if self._follower else f"Added {name!r}; family.save() stores it."]
        sentences.append(describe_results(member))
        if is_under_floor:
            sentences.append(f"That is under the floor of {floor:g}.")
        if panel.skill is not None:
            sentences.append("A member is stored and measured at full skill.")
        self._server.publish_notice(" ".join(sentences), "error" if is_under_floor else "info")

    def _follow_run(self) -> None:
        if self._follower is None:
            return
        is_training = self._follower.is_training
        self._is_state_stale |= is_training != self._is_training
        self._is_training = is_training
        with self._report_errors():
            if family := self._follower.load_if_changed():
                self._session.replace_family(family)
                self._is_state_stale = True

    def _advance_panels(self, seconds: float) -> None:
        if not self._session.shared.is_paused:
            with self._report_errors():
                self._is_frame_stale |= self._session.advance(seconds)

    def _publish_changes(self) -> None:
        if self._is_state_stale:
            self._publish_state(is_saving=False)
            self._is_state_stale = False
            self._is_frame_stale = True
        if self._is_frame_stale and self._server.is_frame_requested:
            self._render_panels()
            self._server.publish_frame(encode_frame(self._session))
            self._is_frame_stale = False

    def _render_panels(self) -> None:
        shared = self._session.shared
        try:
            for panel in self._session.panels:
                panel.render()
        except Exception as error:  # graphics libraries share no exception type
            shared.can_render = False
            message = f"Rendering {shared.task.name} failed, so the panels show feature plots: {error}"
            self._server.publish_notice(message, "error")

    def _publish_state(self, is_saving: bool) -> None:
        status = {"is_saving": is_saving, "is_training": self._is_training}
        self._server.publish_state(describe_session(self._session) | status)
