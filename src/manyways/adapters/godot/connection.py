"""The TCP connection to a game. A frame is a 4-byte little-endian length, followed by that many bytes of JSON."""

import logging
import socket
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import pydantic_core

from manyways.adapters.godot.process import GameProcess
from manyways.adapters.godot.settings import GodotSettings
from manyways.core.errors import InputError

_LOOPBACK_HOST = "127.0.0.1"
_LENGTH_BYTES = 4
_ACCEPT_POLL_SECONDS = 0.05
_EXIT_TIMEOUT_SECONDS = 2.0
_MAX_SOCKET_TIMEOUT_SECONDS = 10.0**6  # larger values overflow on some platforms

_logger = logging.getLogger(__name__)
_scope: ContextVar[ExitStack | None] = ContextVar("godot_connection_scope", default=None)


@contextmanager
def close_games_on_exit() -> Iterator[None]:
    """Close each connection that is opened in the block.

    A game connects only once, so its connection must outlive the probe, the checks, the trainer and the evaluators.
    """
    with ExitStack() as stack:
        stack.callback(_scope.reset, _scope.set(stack))
        yield


class GameConnection:
    """Accepts one game on loopback, after starting it if `settings` has an executable. Failures raise InputError."""

    def __init__(self, settings: GodotSettings, seed: int, reply_timeout_seconds: float) -> None:
        self._settings = settings
        self._reply_timeout_seconds = min(reply_timeout_seconds, _MAX_SOCKET_TIMEOUT_SECONDS)
        self._process: GameProcess | None = None
        with ExitStack() as resources, _listen(settings.get_listen_port()) as listener:
            port = listener.getsockname()[1]
            if settings.executable:
                self._process = GameProcess(settings.executable, settings.list_launch_flags(port, seed))
                resources.callback(self._process.kill)
            else:
                _logger.warning("Waiting for a game on %s:%d. Press Play in the Godot editor.", _LOOPBACK_HOST, port)
            self._socket = resources.enter_context(self._accept(listener))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            resources.callback(_request_exit, self._socket, self._process)
            # The finalizer also runs at garbage collection and at interpreter exit.
            self.close = weakref.finalize(self, resources.pop_all().close)
        if (scope := _scope.get()) is not None:
            scope.callback(self.close)

    def send(self, message: Mapping[str, object]) -> None:
        with self._convert_socket_errors(message["type"]):
            self._socket.settimeout(self._reply_timeout_seconds)
            self._socket.sendall(_encode_frame(message))

    def request(self, message: Mapping[str, object], reply_type: str) -> dict[str, Any]:
        """Send `message`, and return the reply, whose `type` must be `reply_type`."""
        self.send(message)
        deadline = time.monotonic() + self._reply_timeout_seconds
        with self._convert_socket_errors(message["type"]):
            byte_count = int.from_bytes(self._receive_bytes(_LENGTH_BYTES, deadline), "little")
            if byte_count > self._settings.max_frame_bytes:
                raise self._make_error(
                    f"announced a frame of {byte_count:,} bytes, which exceeds the environment argument "
                    f"max_frame_bytes={self._settings.max_frame_bytes}."
                )
            payload = self._receive_bytes(byte_count, deadline)
        try:
            reply = pydantic_core.from_json(payload)
        except ValueError as error:
            has_non_finite_number = b"nan" in payload or b"inf," in payload or b"inf]" in payload
            hint = " Godot writes NaN and infinity as `nan` and `inf`, which are not JSON." * has_non_finite_number
            raise self._make_error(f"sent a frame that is not valid JSON: {error}.{hint}") from None
        if not isinstance(reply, dict) or reply.get("type") != reply_type:
            raise self._make_error(f"sent {payload[:80].decode(errors='replace')!r}; expected type {reply_type!r}.")
        return reply

    def _accept(self, listener: socket.socket) -> socket.socket:
        timeout_seconds = self._settings.connect_timeout_seconds
        deadline = time.monotonic() + timeout_seconds
        listener.settimeout(_ACCEPT_POLL_SECONDS)
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                return listener.accept()[0]
            if self._process and (exit_description := self._process.wait_for_exit(0)):
                raise self._make_error(f"{exit_description} before it connected.")
        raise self._make_error(
            f"did not connect to {_LOOPBACK_HOST}:{listener.getsockname()[1]} within connect_timeout_seconds="
            f"{timeout_seconds:g}. Its scene needs a Sync node in training mode."
        )

    def _receive_bytes(self, byte_count: int, deadline: float) -> bytearray:
        data = bytearray(byte_count)
        remaining = memoryview(data)
        while remaining:
            timeout_seconds = deadline - time.monotonic()
            if timeout_seconds <= 0:
                raise TimeoutError
            self._socket.settimeout(timeout_seconds)
            received_count = self._socket.recv_into(remaining)
            if not received_count:
                raise ConnectionResetError
            remaining = remaining[received_count:]
        return data

    @contextmanager
    def _convert_socket_errors(self, message_type: object) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise self._make_error(
                f"did not answer {message_type!r} within worker_timeout_seconds={self._reply_timeout_seconds:g}."
            ) from None
        except OSError:
            exit_description = self._process and self._process.wait_for_exit(_EXIT_TIMEOUT_SECONDS)
            cause = exit_description or "closed the connection"
            raise self._make_error(f"{cause} before it answered {message_type!r}.") from None

    def _make_error(self, predicate: str) -> InputError:
        return InputError(f"The game {predicate}{self._process.format_output() if self._process else ''}")


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK_HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {_LOOPBACK_HOST}:{port}: {error.strerror}. Stop the program that uses this port, or "
            "set the environment argument `port`."
        ) from error


def _encode_frame(message: Mapping[str, object]) -> bytes:
    payload = pydantic_core.to_json(message)
    return len(payload).to_bytes(_LENGTH_BYTES, "little") + payload


def _request_exit(connection: socket.socket, process: GameProcess | None) -> None:
    with suppress(OSError):  # the game may have crashed, or stopped reading
        connection.settimeout(_EXIT_TIMEOUT_SECONDS)
        connection.sendall(_encode_frame({"type": "close"}))
    if process:
        process.wait_for_exit(_EXIT_TIMEOUT_SECONDS)
