"""The object that steps environment instances on a cluster node. It must not import JAX."""

import os
import pickle
import secrets
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from manyways.adapters.worker_process import call_for_reply
from manyways.core.env import HostVectorEnv
from manyways.core.errors import import_extra, wrap_env_errors

TOKEN_BYTES = 32
_TOKEN_TIMEOUT_SECONDS = 10


class RemoteEnvSource(NamedTuple):
    """What a node needs to construct the environment."""

    name: str
    pickled_open_envs: bytes
    working_directory: str  # of the training process
    files: Mapping[str, bytes]  # by their path relative to `working_directory`
    import_paths: Sequence[str]  # relative where they are under `working_directory`


class RemoteEnvServer:
    """Holds one shard of each open batch, so that training and evaluation share a worker."""

    def __init__(self, source: RemoteEnvSource) -> None:
        self._source = source
        self._shards: dict[int, HostVectorEnv] = {}
        self._upload_directory = tempfile.TemporaryDirectory()
        self._enter_working_directory()

    def _enter_working_directory(self) -> None:
        """Use the training process's own directory if this node shares its disk, and otherwise the uploaded files."""
        source = self._source
        root = Path(source.working_directory)
        if not root.is_dir() or not all(_has_content(root / path, content) for path, content in source.files.items()):
            root = Path(self._upload_directory.name)
            write_user_files(root, source.files)
        os.chdir(root)
        sys.path.extend(str(root / path) for path in source.import_paths)

    def listen(self) -> tuple[str, int]:
        """Listen on a free port of the address by which the cluster knows this node, and return both."""
        host = import_extra("ray", "ray").util.get_node_ip_address()
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        return host, self._listener.getsockname()[1]

    def serve(self, token: bytes) -> None:
        """Answer requests until the training process disconnects, then close every instance."""
        with self._listener:
            connection = accept_authenticated_connection(self._listener, token)
        with closing(self), suppress(EOFError, ConnectionError), connection, connection.makefile("rwb") as stream:
            while True:
                batch_id, method_name, *arguments = pickle.load(stream)
                if method_name == "close":
                    self._close_shard(batch_id)
                    continue
                if method_name == "open":
                    reply = call_for_reply(self._open_shard, batch_id, *arguments)
                else:
                    reply = call_for_reply(getattr(self._shards[batch_id], method_name), *arguments)
                pickle.dump(reply, stream)
                stream.flush()

    def close(self) -> None:
        for batch_id in list(self._shards):
            self._close_shard(batch_id)
        self._upload_directory.cleanup()

    def _close_shard(self, batch_id: int) -> None:
        if batch_id in self._shards:
            self._shards.pop(batch_id).close()

    def _open_shard(self, batch_id: int, num_envs: int) -> None:
        with wrap_env_errors(self._source.name, "its constructor, on a Ray worker"):
            self._shards[batch_id] = pickle.loads(self._source.pickled_open_envs)(num_envs)


def accept_authenticated_connection(listener: socket.socket, token: bytes) -> socket.socket:
    """Return the first connection that begins with `token`. Nothing from any other is unpickled."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_TOKEN_TIMEOUT_SECONDS)
        received = b""
        with suppress(OSError):
            while len(received) < len(token) and (part := connection.recv(len(token) - len(received))):
                received += part
        if secrets.compare_digest(received, token):
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
        connection.close()


def write_user_files(root: Path, files: Mapping[str, bytes]) -> None:
    for relative_path, content in files.items():
        path = root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
