"""Exclusive write locks between processes. The operating system releases one if its process is killed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from manyways.core.errors import InputError

_held_locks: ContextVar[frozenset[Path]] = ContextVar("held_locks", default=frozenset())


@contextmanager
def hold_lock(lock_path: Path, target: Path, *, is_reentrant: bool, is_temporary: bool = False) -> Iterator[None]:
    """Hold the lock at `lock_path`, or raise InputError without waiting.

    Args:
        target: the file or directory that the lock protects, for the error message.
        is_reentrant: whether a lock that an enclosing block holds is sufficient.
        is_temporary: whether to delete the lock file on exit.
    """
    lock_path = lock_path.resolve()
    if is_reentrant and lock_path in _held_locks.get():
        yield
        return
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another process is writing to {target}. Wait for it to finish, or use another path."
        ) from None
    _held_locks.set(_held_locks.get() | {lock_path})
    try:
        yield
    finally:
        _held_locks.set(_held_locks.get() - {lock_path})
        if is_temporary:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()
        lock.release()


@contextmanager
def hide_held_locks() -> Iterator[None]:
    """Treat the block as another writer, so that a user's callback cannot write to the run that is calling it."""
    token = _held_locks.set(frozenset())
    try:
        yield
    finally:
        _held_locks.reset(token)
