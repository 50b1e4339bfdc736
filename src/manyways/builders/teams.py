"""Teams: their definitions, their directories, and the opponents that each one is to the others."""

import re
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from manyways.adapters.wrappers.agent_selection import select_agents
from manyways.builders.user_code import UserCallables
from manyways.config.files import read_run_config
from manyways.config.schema import Config
from manyways.core.errors import InputError
from manyways.core.opponents import OpponentSampler
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory

_MIN_TEAMS = 2
_TEAM_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"  # it is also the name of a directory


class TeamOpponents(OpponentSampler[Family]):
    """Controls each agent with the family of its team. A team that has no family yet acts at random.

    Attributes:
        families: each team's current family.
        snapshots: each team's past families, one of which plays an episode with probability `snapshot_fraction`.
    """

    def __init__(self, teams: Mapping[str, str]) -> None:
        self.teams = dict(teams)
        self.families: dict[str, Family] = {}
        self.snapshots: dict[str, list[Family]] = {}
        self.snapshot_fraction = 0.0
        self._agent_teams: dict[Hashable, str] = {}

    def check_agents(self, agent_ids: Sequence[Hashable]) -> None:
        self._agent_teams = assign_agents_to_teams(self.teams, agent_ids)

    def sample_opponent(
        self, agent_id: Hashable, episode_seed: int
    ) -> tuple[Family, Float[np.ndarray, " latent"]] | None:
        team = self._agent_teams[agent_id]
        if team not in self.families:
            return None
        family = self.families[team]
        # Teammates share this generator's numbers, so they get one snapshot, and one latent if they train with one.
        rng = np.random.default_rng([episode_seed, list(self.teams).index(team)])
        has_shared_latent = family.config.get("rewards") == "shared"
        if (snapshots := self.snapshots.get(team)) and rng.random() < self.snapshot_fraction:
            family = snapshots[rng.integers(len(snapshots))]
        if not has_shared_latent:
            rng = np.random.default_rng([episode_seed, zlib.crc32(str(agent_id).encode())])
        return family, family.latents.sample(1, rng)[0]


def validate_teams(teams: object) -> dict[str, str]:
    """Return `teams` as a dict from names to patterns, or raise InputError."""
    if not isinstance(teams, Mapping) or len(teams) < _MIN_TEAMS:
        raise InputError(
            f"teams must map at least {_MIN_TEAMS} names to agent patterns, as in "
            f"{{'predators': 'adversary_*', 'prey': 'agent_*'}}; got {teams!r:.80}."
        )
    for name, pattern in teams.items():
        if not isinstance(name, str) or not re.fullmatch(_TEAM_NAME_PATTERN, name):
            raise InputError(f"A team's name must be 1 to 64 letters, digits, '_' or '-'; got {name!r:.80}.")
        if not isinstance(pattern, str) or not pattern.strip():
            raise InputError(f"The team {name!r} is empty: expected a pattern such as 'red_*'; got {pattern!r:.80}.")
    if len({name.lower() for name in teams}) < len(teams):
        raise InputError(f"Team names must differ in more than case, because they name directories; got {list(teams)}.")
    return dict(teams)


def assign_agents_to_teams(teams: Mapping[str, str], agent_ids: Sequence[Hashable]) -> dict[Hashable, str]:
    """Return each agent's team. Raise InputError unless each team has an agent, and each agent has exactly one team."""
    agent_teams: dict[Hashable, str] = {}
    for name, pattern in teams.items():
        try:
            team_agents = select_agents(agent_ids, pattern, has_opponents=True)
        except InputError as error:
            raise InputError(f"The team {name!r} is empty. {error}") from None
        for agent in team_agents:
            if (other := agent_teams.setdefault(agent, name)) != name:
                raise InputError(
                    f"The teams {other!r} ({teams[other]}) and {name!r} ({pattern}) overlap: both match {agent!r}. "
                    "Each agent must be in exactly one team."
                )
    if unassigned := [str(agent) for agent in agent_ids if agent not in agent_teams]:
        raise InputError(f"No team matches {', '.join(unassigned)}. Each agent must be in exactly one team.")
    return agent_teams


def read_teams(directory: Path) -> dict[str, str]:
    """Return the teams of the run in `directory`, or an empty dict if it is not a run with teams."""
    if RunDirectory(directory).contains_run:
        return {}
    for config_path in sorted(directory.glob("*/config.toml")):
        team_directory = RunDirectory(config_path.parent)
        teams = read_run_config(team_directory).get("teams") if team_directory.contains_run else None
        if teams and team_directory.path.name in validate_teams(teams):
            return dict(teams)
    return {}


def add_team_opponents(family: Family, config: Config, user_code: UserCallables) -> UserCallables:
    """If `family` is a team's and no opponents are given, load the other teams from the directories beside its own."""
    if not config.teams or config.others is not None or user_code.others is not None:
        return user_code
    opponents = TeamOpponents(validate_teams(config.teams))
    run_directory = RunDirectory.from_family(family)
    for name, pattern in config.teams.items():
        if pattern == config.agents:
            continue
        path = RunDirectory(run_directory.path.parent / name).family if run_directory else None
        if path is None or not path.exists():
            raise InputError(
                f"The family was trained against the team {name!r}, which is not in a directory of that name beside "
                "its own run. Pass --others RUN, file.py:bot or random."
            )
        opponents.families[name] = Family.load(path)
    return replace(user_code, others=opponents)
