"""The training process's handle to one Ray actor that steps environment instances.

Ray places and supervises the actor. Steps use a TCP connection to it, because an actor call takes several times
longer than a local worker's round trip.
"""

import multiprocessing.connection
import pickle
import secrets
import socket
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, BinaryIO

from manyways.adapters.remote_env_server import TOKEN_BYTES, RemoteEnvServer, RemoteEnvSource
from manyways.adapters.worker_process import describe_timeout
from manyways.core.errors import EnvError, InputError

_POLL_SECONDS = 1.0


class WorkerLostError(Exception):
    """The actor has died, or cannot be reached."""


class RayWorker:
    """`ray` is the connected module, which is an optional dependency."""

    def __init__(self, ray: ModuleType, source: RemoteEnvSource, cpu_count: float, timeout_seconds: float) -> None:
        self._ray = ray
        self._env_name = source.name
        self._timeout_seconds = timeout_seconds
        self._token = secrets.token_bytes(TOKEN_BYTES)
        actor_class = ray.remote(num_cpus=cpu_count, scheduling_strategy="SPREAD")(RemoteEnvServer)
        self._actor = actor_class.remote(source)
        self._address_reference = self._actor.listen.remote()
        self.exit_reference = self._actor.serve.remote(self._token)
        self._connection = ExitStack()
        self._stream: BinaryIO | None = None
        self._send_error: Exception | None = None
        self._is_reply_due = False

    def send(self, *message: object) -> None:
        """`receive` reports a failure, so that the other workers still get their requests."""
        if self._is_reply_due:  # another worker's error ended the previous call
            with suppress(InputError, WorkerLostError):
                self.receive()
        self._is_reply_due = True
        try:
            self._write(self._stream or self._connect(), message)
        except (OSError, self._ray.exceptions.RayError) as error:
            self._send_error = error

    def notify(self, *message: object) -> None:
        """Send a request that has no reply, if the worker is connected."""
        if self._stream is not None:
            with suppress(OSError):
                self._write(self._stream, message)

    def receive(self) -> Any:
        self._is_reply_due = False
        if self._send_error is not None:
            raise WorkerLostError(str(self._send_error)) from self._send_error
        assert self._stream is not None
        try:
            self._wait_until_readable()
            reply = pickle.load(self._stream)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise WorkerLostError(f"its connection ended ({error})") from error
        if isinstance(reply, InputError):
            raise reply
        return reply

    def disconnect(self) -> bool:
        """Make the actor close its instances and resolve `exit_reference`. Return False if it never connected."""
        was_connected = self._stream is not None
        self._stream = None
        self._send_error = ConnectionError("it was closed")
        with suppress(OSError):
            self._connection.close()
        return was_connected

    def kill(self) -> None:
        self.disconnect()
        self._ray.kill(self._actor)

    def _connect(self) -> BinaryIO:
        if self._send_error is not None:
            raise self._send_error
        try:
            address = self._ray.get(self._address_reference, timeout=self._timeout_seconds)
        except self._ray.exceptions.GetTimeoutError:
            message = describe_timeout(self._env_name, self._timeout_seconds)
            raise EnvError(f"{message} It had not started, so the Ray cluster may have no free CPU.") from None
        self._socket = self._connection.enter_context(socket.create_connection(address, self._timeout_seconds))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(self._token)
        stream: Any = self._connection.enter_context(self._socket.makefile("rwb"))
        self._stream = stream
        return stream

    def _wait_until_readable(self) -> None:
        """A node that loses power closes no connection, but Ray's health checks notice it."""
        elapsed_seconds = 0.0
        while not multiprocessing.connection.wait([self._socket], _POLL_SECONDS):
            elapsed_seconds += _POLL_SECONDS
            if self._ray.wait([self.exit_reference], timeout=0)[0]:
                raise ConnectionError("Ray reports that the actor has stopped")
            if elapsed_seconds >= self._timeout_seconds:
                self.kill()
                raise EnvError(describe_timeout(self._env_name, self._timeout_seconds))

    @staticmethod
    def _write(stream: BinaryIO, message: tuple) -> None:
        pickle.dump(message, stream)
        stream.flush()
