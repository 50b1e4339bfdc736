import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from manyways import InputError
from manyways.viewer.server import ViewerServer

TIMEOUT_SECONDS = 30
ACKNOWLEDGMENT = '{"type": "acknowledge_frame"}'


@pytest.fixture
def server():
    with closing(ViewerServer(0)) as server:
        yield server


def request_status(server, target, **headers):
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", target, headers=headers)
        return connection.getresponse().status


def open_socket(server, query=None, **options):
    url = urlsplit(server.url)
    return connect(f"ws://{url.netloc}/socket?{url.query if query is None else query}", proxy=None, **options)


def test_server_listens_on_loopback_and_serves_the_page_with_its_token(server):
    url = urlsplit(server.url)
    assert url.hostname == "127.0.0.1"
    assert request_status(server, f"/?{url.query}") == 200
    assert request_status(server, f"/?{url.query}", Host=f"localhost:{url.port}") == 200


@pytest.mark.parametrize("query", ["", "token=", "token=incorrect", "token=%C3%A9"])
def test_request_without_the_token_is_rejected(server, query):
    assert request_status(server, f"/?{query}") == 403
    with pytest.raises(InvalidStatus, match="403"), open_socket(server, query):
        pass


def test_token_of_another_start_is_rejected(server):
    with closing(ViewerServer(0)) as other_server:
        assert request_status(server, f"/?{urlsplit(other_server.url).query}") == 403


@pytest.mark.parametrize("origin", ["http://other.invalid", "http://127.0.0.1:1", "null"])
def test_other_origin_is_rejected_despite_the_token(server, origin):
    assert request_status(server, f"/?{urlsplit(server.url).query}", Origin=origin) == 403
    with pytest.raises(InvalidStatus, match="403"), open_socket(server, origin=origin):
        pass


def test_other_host_is_rejected_despite_the_token(server):
    url = urlsplit(server.url)
    assert request_status(server, f"/?{url.query}", Host=f"other.invalid:{url.port}") == 403


def test_port_in_use_is_an_input_error(server):
    with pytest.raises(InputError, match="Cannot listen on port="):
        ViewerServer(urlsplit(server.url).port)


@pytest.mark.parametrize("text", ["{", "[]", '{"type": "quit"}', '{"type": "set_playback", "speed": NaN}'])
def test_invalid_message_gets_an_error_and_the_next_command_is_accepted(server, text):
    with open_socket(server) as socket:
        socket.send(text)
        assert json.loads(socket.recv(TIMEOUT_SECONDS))["level"] == "error"
        socket.send('{"type": "restart"}')
        assert server.commands.get(timeout=TIMEOUT_SECONDS).type == "restart"


def test_slow_client_skips_to_the_latest_frame(server):
    server.publish_state({})
    with open_socket(server) as socket:
        socket.recv(TIMEOUT_SECONDS)
        for frame in (b"1", b"2", b"3", b"4"):
            server.publish_frame(frame)
        server.publish_notice("published", "info")
        *frames, notice = (socket.recv(TIMEOUT_SECONDS) for _ in range(3))
        assert frames == [b"1", b"2"]
        assert "published" in notice
        assert not server.is_frame_requested
        socket.send(ACKNOWLEDGMENT)
        assert socket.recv(TIMEOUT_SECONDS) == b"4"
