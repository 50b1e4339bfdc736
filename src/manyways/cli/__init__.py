"""The command line: argument parsing and output only. JAX is not imported until a subcommand runs."""

import functools
import gc
import inspect
import os
import sys
import traceback
import warnings
from typing import Annotated

import typer

from manyways.cli import evaluation, exporting, members, playing, reporting, skill, sweeps, targeting, training
from manyways.cli.console import EXIT_INTERRUPTED, EXIT_INVALID_INPUT
from manyways.cli.options import Subcommand
from manyways.core.errors import EnvError, InputError
from manyways.storage.names import escape_control_characters

_GC_ALLOCATION_THRESHOLD = 100_000
_DEBUG_PARAMETER = inspect.Parameter(
    "debug",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--debug", help="Print the traceback of an error.")],
)

app = typer.Typer(
    help="Train one network that holds many different, near-optimal ways to solve a task.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _handle_user_errors(subcommand: Subcommand) -> Subcommand:
    """Report invalid input and interrupts as a message on stderr and an exit status. Add the option `--debug`."""

    @functools.wraps(subcommand)
    def run_subcommand(debug: bool, **arguments: object) -> None:
        try:
            subcommand(**arguments)
        except (InputError, OSError) as error:
            _print_error(f"Error: {error}", error, debug)
            raise typer.Exit(EXIT_INVALID_INPUT) from None
        except KeyboardInterrupt as interrupt:
            _print_error(str(interrupt) or "Interrupted.", interrupt, debug)
            raise typer.Exit(EXIT_INTERRUPTED) from None

    parameters = [*inspect.signature(subcommand, eval_str=True).parameters.values(), _DEBUG_PARAMETER]
    run_subcommand.__dict__["__signature__"] = inspect.Signature(parameters)
    run_subcommand.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_subcommand


def _print_error(message: str, error: BaseException, debug: bool) -> None:
    if debug:
        parts = ["".join(traceback.format_exception(error)).rstrip(), message]
    else:
        parts = [message, *getattr(error, "__notes__", ())]
        if isinstance(error, EnvError) and error.__cause__ is not None:
            parts[0] += " (--debug shows the traceback)"
    print(_escape_lines("\n".join(parts)), file=sys.stderr)


def _escape_lines(text: str) -> str:
    return "\n".join(map(escape_control_characters, text.split("\n")))


def _reserve_stdout() -> None:
    """Move `sys.stdout` to a new file descriptor, and send descriptor 1 to stderr for the rest of the process.

    Native libraries and child processes write to descriptor 1, some only at exit, and would corrupt `--json`.
    """
    descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # A redirected stream may have an encoding, such as cp1252, that lacks characters of the output.
    sys.stdout = os.fdopen(descriptor, "w", buffering=1, encoding=sys.stdout.encoding, errors="backslashreplace")


_SUBCOMMANDS: dict[str, Subcommand] = {
    "check": training.check_env,
    "train": training.train_family,
    "eval": evaluation.evaluate_runs,
    "select": members.select_members,
    "target": targeting.store_target_member,
    "calibrate": skill.calibrate_family,
    "name": members.rename_member,
    "remove": members.remove_members,
    "adapt": members.adapt_family,
    "report": reporting.write_report,
    "play": playing.play_family,
    "export": exporting.export_family,
    "tournament": evaluation.run_tournament,
    "sweep": sweeps.run_sweep,
    "reproduce": sweeps.reproduce_experiments,
    "list": training.list_built_ins,
}
for _name, _subcommand in _SUBCOMMANDS.items():
    app.command(_name)(_handle_user_errors(_subcommand))


def main() -> None:
    # Importing JAX and tracing allocate millions of long-lived objects, which the garbage collector would rescan.
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    warnings.formatwarning = lambda message, *_, **__: _escape_lines(f"Warning: {message}\n")
    _reserve_stdout()
    app(prog_name="manyways")
