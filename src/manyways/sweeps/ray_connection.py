"""The connection to a Ray cluster, for sweeps and for environment workers."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

from manyways.core.errors import InputError, import_extra


@contextmanager
def open_ray_connection(address: str) -> Iterator[ModuleType]:
    """Yield the `ray` module, connected to `address`. A connection that the user has made is used and left open."""
    _check_address(address)
    ray = import_extra("ray", "ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # `ray.init` replaces the handler
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
            try:
                stack.enter_context(ray.init(address, log_to_driver=False, logging_level="error"))
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise InputError(f"Cannot connect to a Ray cluster at {address}: {error}") from error
        yield ray


def _check_address(address: str) -> None:
    """Ray Client has no generator tasks, which stream a sweep's checkpoints, and would proxy every env step."""
    if not isinstance(address, str) or not address:
        raise InputError(f"ray must be the address of a cluster, 'auto' or 'HOST:6379'; got {address!r:.80}.")
    resolved_address = os.environ.get("RAY_ADDRESS", address) if address == "auto" else address
    if "://" in resolved_address:
        raise InputError(
            f"The Ray address {resolved_address} is a Ray Client address, which is unsupported. Run the command on a "
            "node of the cluster, or with `ray job submit`, and pass --ray auto or --ray HOST:6379."
        )
