"""Handling SIGINT and SIGTERM so that a run can be saved before it stops."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, as SIGINT does, instead of ending the process at once."""
    with _install_handler([signal.SIGTERM], signal.default_int_handler):
        yield


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A second signal raises KeyboardInterrupt."""
    received = threading.Event()

    def handle_signal(*_: object) -> None:
        if received.is_set():
            raise KeyboardInterrupt
        received.set()

    with _install_handler([signal.SIGINT, signal.SIGTERM], handle_signal):
        yield received


@contextmanager
def _install_handler(signal_numbers: Sequence[signal.Signals], handler: Callable[..., object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python allows only it to install handlers
        signal_numbers = ()
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
