"""The game's process: starting it, describing how it ended, and stopping it with its children."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from manyways.core.errors import InputError

_OUTPUT_LINE_COUNT = 12
_MAX_OUTPUT_LINE_BYTES = 300
_OUTPUT_TIMEOUT_SECONDS = 0.5


class GameProcess:
    def __init__(self, executable: str, flags: Sequence[str]) -> None:
        path = Path(executable).expanduser()
        command = path.absolute() if path.is_file() else shutil.which(executable)
        if command is None:
            raise InputError(
                f"executable={executable} is neither a file nor a command. For a macOS .app, name the file in its "
                "Contents/MacOS directory."
            )
        try:
            # In its own session, the game does not receive the terminal's Ctrl-C before the run has been saved.
            self._process = subprocess.Popen(
                [command, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"executable={executable} cannot be started: {error.strerror}.") from error
        self._output_lines: deque[bytes] = deque(maxlen=_OUTPUT_LINE_COUNT)
        self._output_reader = threading.Thread(target=self._read_output, daemon=True)
        self._output_reader.start()

    def wait_for_exit(self, timeout_seconds: float) -> str | None:
        """Return how the process ended, or None if it is still running after `timeout_seconds`."""
        try:
            exit_code = self._process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            return None
        self._output_reader.join(_OUTPUT_TIMEOUT_SECONDS)
        if exit_code < 0:
            return f"was terminated by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        return f"exited with code {exit_code}"

    def format_output(self) -> str:
        """Return the last lines that the game printed, as the end of an error message."""
        lines = [line.decode(errors="replace").rstrip() for line in self._output_lines.copy() if line.strip()]
        return "\n  ".join([" Its last output:", *lines]) if lines else ""

    def kill(self) -> None:
        """Kill the process and its children, which include the engine if the executable is a wrapper script."""
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True, check=False)
        else:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a group of zombies
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read_output(self) -> None:
        """Drain the pipe continuously, because the game would block on a full one."""
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in iter(partial(output.readline, _MAX_OUTPUT_LINE_BYTES), b""):
                self._output_lines.append(line)
