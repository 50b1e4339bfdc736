"""A game that answers each request with the next entry of a JSON script, and records the requests.

An entry is a message, or one of ["raw", HEX], ["close"], ["hang"] and ["crash"].
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

directory = Path(sys.argv[1])
(directory / "pid").write_text(str(os.getpid()))
port = int(sys.argv[2].removeprefix("--port="))
replies = iter(json.loads((directory / "script.json").read_text()))
with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as stream:
    while header := stream.read(4):
        request = stream.read(int.from_bytes(header, "little"))
        with (directory / "requests.jsonl").open("ab") as log:
            log.write(request + b"\n")
        if json.loads(request)["type"] == "handshake":
            continue
        match next(replies, ["close"]):
            case ["raw", data]:
                connection.sendall(bytes.fromhex(data))
            case ["close"]:
                break
            case ["hang"]:
                signal.pause()
            case ["crash"]:
                print("SCRIPT ERROR: Invalid index", flush=True)
                sys.exit(3)
            case message:
                payload = json.dumps(message).encode()
                connection.sendall(len(payload).to_bytes(4, "little") + payload)
