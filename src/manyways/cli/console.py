"""Terminal output primitives: lines, tables, JSON and exit statuses. Users' text is never interpreted as markup."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table

from manyways.storage.names import escape_control_characters

EXIT_RUN_FAILED = 1
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT
_PIPED_TABLE_WIDTH = 200


def redirect_stdout_to_stderr() -> AbstractContextManager[TextIO]:
    """Reserve stdout for the result while user code, which may print, runs."""
    return redirect_stdout(sys.stderr)


def print_json(document: Mapping[str, object]) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_line(text: str = "") -> None:
    print(escape_control_characters(text))


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: Sequence[int] = (0,)) -> None:
    """Print a table whose `text_columns` are left-aligned and whose other columns are right-aligned."""
    columns = [
        Column(header, justify="left" if index in text_columns else "right", overflow="fold")
        for index, header in enumerate(headers)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    width = None if sys.stdout.isatty() else _PIPED_TABLE_WIDTH
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)
