"""The `--team` option of `train`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from manyways.cli.console import print_json, print_line
from manyways.cli.member_output import build_family_json
from manyways.cli.training_output import print_training_summary
from manyways.core.errors import InputError

if TYPE_CHECKING:
    from manyways.policy.family import Family


def parse_teams(texts: Sequence[str]) -> dict[str, str]:
    teams = {}
    for text in texts:
        name, separator, pattern = (part.strip() for part in text.partition("="))
        if not separator:
            raise InputError(f"--team expects NAME=PATTERN, such as 'prey=agent_*'; got {text!r}.")
        if name in teams:
            raise InputError(f"--team names {name!r} twice. Separate the patterns of one team with commas.")
        teams[name] = pattern
    return teams


def print_teams(families: Mapping[str, Family], as_json: bool) -> None:
    if as_json:
        print_json({"teams": {name: build_family_json(family) for name, family in families.items()}})
        return
    for name, family in families.items():
        print_line(f"Team {name} ({family.config['agents']})")
        print_training_summary(family)
        print_line()
