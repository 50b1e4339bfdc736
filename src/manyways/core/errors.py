"""Errors that a user can fix. The CLI prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_MAX_LISTED_OPTIONS = 24
# What parsing code raises on malformed data.
_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RecursionError)


class InputError(ValueError):
    """Invalid user input. The message names the cause and the fix."""


class EnvError(InputError):
    """The environment raised an exception or returned invalid data."""


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `known`, suggesting the closest match."""
    options = list(known)
    by_lowercase = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1)
    if matches:
        return InputError(f"Unknown {kind} {name!r}. Did you mean {by_lowercase[matches[0]]!r}?")
    if not options:
        return InputError(f"Unknown {kind} {name!r}: there are none to choose from.")
    listed = ", ".join(options[:_MAX_LISTED_OPTIONS])
    if len(options) > _MAX_LISTED_OPTIONS:
        listed += ", ..."
    return InputError(f"Unknown {kind} {name!r}. Choose from: {listed}.")


@contextmanager
def wrap_file_errors(path: object, expected: str) -> Iterator[None]:
    """Convert an exception from parsing the file at `path` into an InputError that names the `expected` content."""
    try:
        yield
    except _PARSE_ERRORS as error:
        if isinstance(error, InputError) and str(path) in str(error):
            raise
        raise InputError(f"{path} is corrupt, or is not {expected} ({type(error).__name__}: {error}).") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an InputError that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{module} requires the {extra!r} extra. In the manyways source directory, run: pip install '.[{extra}]'"
        ) from error


@contextmanager
def wrap_env_errors(name: str, operation: str) -> Iterator[None]:
    """Convert an exception from the environment `name` during `operation` into an EnvError."""
    try:
        yield
    except EnvError:
        raise
    except InputError as error:
        raise EnvError(f"{name}: {error}") from error
    except Exception as error:
        raise EnvError(f"{name} failed in {operation}: {type(error).__name__}: {error}") from error
