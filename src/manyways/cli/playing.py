"""The `play` subcommand."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option

import manyways
from manyways.cli import options
from manyways.cli.console import print_json, print_line, redirect_stdout_to_stderr
from manyways.core.errors import InputError

_KEY_BINDING = re.compile(r"(?P<key>.+)=(?:(?P<column>\d+):)?(?P<value>[-+]?(?:\d+\.?\d*|\.\d+))")


@options.add_env_options
def play_family(
    overrides: options.EnvOverrides,
    run: options.Run,
    members: Annotated[
        list[str] | None, Option("--member", metavar="NAME", help="Show this member [default: the first two].")
    ] = None,
    keys: Annotated[
        list[str] | None,
        Option("--key", metavar="KEY=[COLUMN:]VALUE", help="Bind a key to an action, such as left=2 or w=1:0.5."),
    ] = None,
    port: Annotated[int, Option(help="The port on 127.0.0.1; 0 takes any free one.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in the default browser.")] = True,
    episodes: Annotated[int | None, Option(help="Held-out episodes on which a saved member is measured.")] = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Run the family live on a local page: steer its style, play against it, and save members. Ctrl-C stops it."""
    stdout = sys.stdout

    def print_url(url: str) -> None:
        with redirect_stdout(stdout):
            if json:
                print_json({"url": url})
            else:
                print_line(f"The viewer is at {url}")
                print_line("Press Ctrl-C to stop it.")
        stdout.flush()

    with redirect_stdout_to_stderr():
        manyways.play(
            run,
            members=members or (),
            keys=parse_key_bindings(keys or ()),
            port=port,
            browser=browser,
            on_start=print_url,
            episodes=episodes,
            seed=seed,
            **overrides,
        )


def parse_key_bindings(texts: Sequence[str]) -> dict[str, tuple[int, float]]:
    bindings = {}
    for text in texts:
        match = _KEY_BINDING.fullmatch(text)
        if match is None:
            raise InputError(f"--key must be KEY=OPTION or KEY=COLUMN:VALUE, such as left=2 or w=1:0.5; got {text!r}.")
        bindings[match["key"]] = (int(match["column"] or 0), float(match["value"]))
    return bindings
