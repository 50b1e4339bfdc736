"""A process that steps environment instances, and the parent's handle to it.

Workers are new interpreters that exchange messages over stdin and stdout: JAX cannot be forked, and unlike
`multiprocessing` this does not import the user's script again. On POSIX each worker leads a process group, so that
the simulators that its instances start end with it.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from manyways.core.errors import EnvError, InputError

_EXIT_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.25


class WorkerProcess:
    def __init__(self, env_name: str, timeout_seconds: float) -> None:
        self.env_name = env_name
        self.timeout_seconds = timeout_seconds
        command = [sys.executable, "-c", f"from {__name__} import serve_requests; serve_requests()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or os.curdir for path in sys.path)}
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )
        self._pending_request: object | None = None
        self._has_timed_out = False
        self._closed = threading.Event()
        threading.Thread(target=self._enforce_timeout, daemon=True).start()

    def send(self, *message: object) -> None:
        assert self.process.stdin
        self._pending_request = message
        with suppress(OSError):  # `receive` reports that the process has died
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()

    def receive(self) -> Any:
        assert self.process.stdout
        try:
            reply = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise EnvError(self._describe_failure()) from None
        finally:
            self._pending_request = None
        if isinstance(reply, InputError):
            raise reply
        return reply

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        for pipe in (self.process.stdin, self.process.stdout):  # the worker exits when it finds either closed
            assert pipe
            with suppress(OSError):
                pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_TIMEOUT_SECONDS)
        self._kill()
        self.process.wait()

    def _enforce_timeout(self) -> None:
        """Kill the worker when a reply is overdue, which makes `receive` return."""
        request, elapsed_seconds = None, 0.0
        while not self._closed.wait(_POLL_SECONDS):
            # Polls are counted instead of reading a clock, which would include the time that this process is suspended.
            is_same_request = request is not None and request is self._pending_request
            elapsed_seconds = elapsed_seconds + _POLL_SECONDS if is_same_request else 0.0
            request = self._pending_request
            self._has_timed_out = elapsed_seconds >= self.timeout_seconds
            # A forked child of a dead worker would keep the reply pipe open.
            if self._has_timed_out or self.process.poll() is not None:
                self._kill()
                return

    def _kill(self) -> None:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):  # the group has no live process
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def _describe_failure(self) -> str:
        if self._has_timed_out:
            return describe_timeout(self.env_name, self.timeout_seconds)
        return (
            f"A worker process of {self.env_name} died with status {self.process.wait()}. Set workers=1 to see the "
            "error in the main process."
        )


def describe_timeout(env_name: str, timeout_seconds: float) -> str:
    return (
        f"A worker process of {env_name} did not reply within worker_timeout_seconds={timeout_seconds:g}, and was "
        "killed. Raise that setting if the environment needs longer."
    )


def serve_requests() -> None:
    """The entry point of a worker process."""
    _ignore_stop_signals()
    parent_pid = os.getppid()
    if sys.platform == "win32":
        _run_request_loop()
        return
    watchdog = threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True)
    watchdog.start()
    try:
        _run_request_loop()
    finally:
        if os.getppid() != parent_pid:  # no parent is left to kill this process group
            watchdog.join()


def _run_request_loop() -> None:
    # The environment and its child processes must neither read the requests nor write to the replies.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send_reply(value: object) -> None:
        pickle.dump(value, replies)
        replies.flush()

    with suppress(EOFError, BrokenPipeError):
        pickled_open_envs, num_envs = pickle.load(requests)
        try:
            envs = pickle.loads(pickled_open_envs)(num_envs)
        except Exception as error:
            send_reply(EnvError(f"A worker process could not construct the environment ({error}). Set workers=1."))
            return
        with closing(envs):
            send_reply(None)
            while True:
                method_name, *arguments = pickle.load(requests)
                send_reply(call_for_reply(getattr(envs, method_name), *arguments))


def call_for_reply(function: Callable[..., object], *arguments: object) -> object:
    """Return the result of the call, or the InputError that it raises."""
    try:
        return function(*arguments)
    except InputError as error:
        error.add_note(f"In the worker process:\n{traceback.format_exc()}")  # pickling drops the cause
        return error


def _ignore_stop_signals() -> None:
    """A scheduler signals every process of a job, and the parent needs its workers until it has saved a checkpoint.

    Child processes must stay stoppable. They would inherit SIG_IGN, whereas `exec` resets a handler.
    """

    def set_handlers(handler: Any) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, handler)

    set_handlers(lambda signal_number, frame: None)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: set_handlers(signal.SIG_DFL))


def _exit_with_parent(parent_pid: int) -> None:
    """Kill this process group once the parent has died, even if an instance is blocked."""
    while os.getppid() == parent_pid:
        time.sleep(_POLL_SECONDS)
    time.sleep(_EXIT_TIMEOUT_SECONDS)  # for the instances to close
    os.killpg(os.getpid(), signal.SIGKILL)
