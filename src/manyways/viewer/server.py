"""Serves the page and its WebSocket on loopback, from a thread of its own."""

import asyncio
import logging
import queue
import secrets
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal
from urllib.parse import parse_qs

from pydantic_core import to_json
from websockets.asyncio.server import ServerConnection, broadcast, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from manyways.core.errors import InputError
from manyways.viewer.commands import AcknowledgeFrame, Command, SetHeldControls, parse_message
from manyways.viewer.page import build_page

NoticeLevel = Literal["info", "error"]

_LOOPBACK_ADDRESS = "127.0.0.1"
_MAX_MESSAGE_BYTES = 2**16
_MAX_UNACKNOWLEDGED_FRAMES = 2  # the page draws one frame while the next is rendered
_CLOSE_TIMEOUT_SECONDS = 1
# Browsers open spare connections and abandon them, which the library would log with a traceback.
_LOGGER = logging.Logger(__name__, logging.CRITICAL)


@dataclass
class _ClientState:
    frame_credits: int = _MAX_UNACKNOWLEDGED_FRAMES
    last_frame: bytes | None = None


class ViewerServer:
    """Any thread may call the public methods, and none of them waits for a client.

    Attributes:
        url: the page's address, with a token that is new for each server.
        commands: the validated commands of all clients.
    """

    def __init__(self, port: int) -> None:
        try:
            listener = socket.create_server((_LOOPBACK_ADDRESS, port))
        except OSError as error:
            raise InputError(f"Cannot listen on port={port}: {error.strerror}. Use 0 for any free port.") from error
        port = listener.getsockname()[1]
        self._token = secrets.token_urlsafe(32)
        self._hosts = (f"{_LOOPBACK_ADDRESS}:{port}", f"localhost:{port}")
        self.url = f"http://{self._hosts[0]}/?token={self._token}"
        self.commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self.is_frame_requested = False  # whether a client can take another frame; a hidden page cannot
        self._page = build_page()
        self._clients: dict[ServerConnection, _ClientState] = {}
        self._state_message: str | None = None
        self._frame: bytes | None = None
        self._stop_event = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, args=(listener,), name="viewer-server", daemon=True)
        self._thread.start()

    def publish_state(self, state: Mapping[str, object]) -> None:
        """Send `state` to every client, and to those that connect later."""
        self._loop.call_soon_threadsafe(self._send_state, _encode_message("state", state))

    def publish_notice(self, text: str, level: NoticeLevel) -> None:
        message = _encode_message("notice", {"text": text, "level": level})
        self._loop.call_soon_threadsafe(broadcast, self._clients, message)

    def publish_frame(self, frame: bytes) -> None:
        """Replace the latest frame. A slow client skips the frames that were replaced before it was ready."""
        self._loop.call_soon_threadsafe(self._send_frame, frame)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop_event.set)
            self._thread.join()

    def _run_loop(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        server = await serve(
            self._handle_client,
            sock=listener,
            process_request=self._process_request,
            compression=None,
            max_size=_MAX_MESSAGE_BYTES,
            close_timeout=_CLOSE_TIMEOUT_SECONDS,
            server_header=None,
            logger=_LOGGER,
        )
        await self._stop_event.wait()
        server.close()
        with suppress(TimeoutError):  # a spare connection that has sent no request would delay the exit
            await asyncio.wait_for(server.wait_closed(), _CLOSE_TIMEOUT_SECONDS)

    def _process_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return the HTTP response to `request`, or None to continue with the WebSocket handshake."""
        if reason := self._find_rejection_reason(request):
            return connection.respond(HTTPStatus.FORBIDDEN, f"{reason}\n")
        path = request.path.partition("?")[0]
        if path == "/socket":
            return None
        if path != "/":
            return connection.respond(HTTPStatus.NOT_FOUND, "Not found.\n")
        response = connection.respond(HTTPStatus.OK, self._page.html)
        del response.headers["Content-Type"]
        response.headers["Content-Type"] = "text/html; charset=utf-8"
        response.headers["Content-Security-Policy"] = self._page.content_security_policy
        response.headers["Referrer-Policy"] = "no-referrer"
        response.headers["Cache-Control"] = "no-store"
        return response

    def _find_rejection_reason(self, request: Request) -> str | None:
        hosts = request.headers.get_all("Host")
        if len(hosts) != 1 or hosts[0] not in self._hosts:
            return f"The Host header must be {' or '.join(self._hosts)}."
        if request.headers.get_all("Origin") not in ([], [f"http://{hosts[0]}"]):
            return "Requests from other origins are not allowed."
        token = parse_qs(request.path.partition("?")[2]).get("token", [""])[0]
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return "The token is missing or incorrect. Open the URL that `manyways play` printed."
        return None

    async def _handle_client(self, connection: ServerConnection) -> None:
        client = self._clients[connection] = _ClientState()
        try:
            if self._state_message is not None:
                broadcast([connection], self._state_message)
            self._send_frame(self._frame)
            with suppress(ConnectionClosed):
                async for text in connection:
                    self._handle_message(connection, client, text)
        finally:
            del self._clients[connection]
            self._send_frame(self._frame)
            # A page that closes sends no key-up event.
            self.commands.put(SetHeldControls(type="set_held_controls", control_indices=[]))

    def _handle_message(self, connection: ServerConnection, client: _ClientState, text: str | bytes) -> None:
        try:
            message = parse_message(text)
        except InputError as error:
            broadcast([connection], _encode_message("notice", {"text": str(error), "level": "error"}))
            return
        if isinstance(message, AcknowledgeFrame):
            client.frame_credits = min(client.frame_credits + 1, _MAX_UNACKNOWLEDGED_FRAMES)
            self._send_frame(self._frame)
        else:
            self.commands.put(message)

    def _send_state(self, message: str) -> None:
        self._state_message = message
        broadcast(self._clients, message)

    def _send_frame(self, frame: bytes | None) -> None:
        self._frame = frame
        for connection, client in self._clients.items():
            if frame is not None and client.frame_credits and client.last_frame is not frame:
                client.frame_credits -= 1
                client.last_frame = frame
                broadcast([connection], frame)
        self.is_frame_requested = any(client.frame_credits for client in self._clients.values())


def _encode_message(message_type: str, fields: Mapping[str, object]) -> str:
    return to_json({"type": message_type, **fields}, inf_nan_mode="null").decode()
