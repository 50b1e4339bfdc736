"""Ask-and-tell search for a latent that suits a changed environment. It imports no JAX, so it can run on a robot."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Protocol, Self, get_args

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from manyways.core.errors import InputError, make_unknown_name_error, wrap_file_errors
from manyways.core.latents import LatentSpace, latent_space_from_json, latent_space_to_json, validate_latent
from manyways.latent_search.strategies import Evolution, GaussianProcess
from manyways.storage.search_file import StoredEvolution, StoredSearch, load_search, save_search

Strategy = Literal["gaussian-process", "evolution"]
_CANDIDATE_COUNT = 400
_LATENT_TOLERANCE = 1e-5  # within which `tell` matches a latent to one that `ask` returned


class HasLatent(Protocol):
    @property
    def latent(self) -> Float[np.ndarray, " latent"]: ...


class SearchableFamily(Protocol):
    """The part of `Family` that a search reads."""

    @property
    def latents(self) -> LatentSpace: ...

    @property
    def members(self) -> Mapping[str, HasLatent]: ...


LatentLike = str | HasLatent | ArrayLike  # a member's name, a member, or a latent


class Search:
    """`ask` for a latent, evaluate it, and `tell` its score (higher is better). `best` is the recommendation."""

    def __init__(
        self,
        family: SearchableFamily | str | os.PathLike[str],
        budget: int = 30,
        seed: int = 0,
        strategy: Strategy = "gaussian-process",
        among: Sequence[LatentLike] | Literal["members"] | None = None,
    ) -> None:
        """`family` may be the path of an export's JSON file, and `budget` is the planned number of trials.

        `among` restricts the search to the given members or latents, or with "members" to all members.
        """
        if budget < 1:
            raise InputError(f"budget must be a number of trials, at least 1; got {budget}.")
        if strategy not in get_args(Strategy):
            raise make_unknown_name_error("strategy", strategy, get_args(Strategy))
        if strategy == "evolution" and among is not None:
            raise InputError("strategy='evolution' mutates latents, so it does not support `among`.")
        if isinstance(family, str | os.PathLike):
            self._space, self._members = _read_export(Path(family))
        else:
            self._space = family.latents
            self._members = {name: member.latent for name, member in family.members.items()}
        self.budget = budget
        self.strategy: str = strategy
        self.history: list[tuple[Float[np.ndarray, " latent"], float | None]] = []  # None for a failed trial
        self._rng = np.random.default_rng(seed)
        self._asked_latents: list[list[float]] = []
        self._optimizer = Evolution() if strategy == "evolution" else GaussianProcess(self._list_candidates(among))

    def ask(self) -> Float[np.ndarray, " latent"]:
        """Return the next latent to evaluate."""
        latent = self._optimizer.ask(self._space, self.budget, self._rng)
        self._asked_latents.append(latent)
        return np.array(latent, np.float32)

    def tell(self, latent: LatentLike, score: float | None = None, *, failed: bool = False) -> None:
        """Record a trial. A `failed` one needs no score: it ranks last, and its latent is never recommended."""
        asked_latent = self._find_asked_latent(self._resolve_latent(latent))
        valid_score = None if failed else _validate_score(score)
        self._optimizer.tell(asked_latent, valid_score)
        self.history.append((np.array(asked_latent, np.float32), valid_score))

    @property
    def best(self) -> Float[np.ndarray, " latent"]:
        latent = self._optimizer.find_best()
        if latent is None:
            raise InputError("The search has no best latent yet: `tell` it the score of one that has never failed.")
        return np.array(latent, np.float32)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the complete state as JSON, so that a loaded search continues identically.

        A saved search with trials that this one lacks is replaced only if `overwrite` is true.
        """
        stored = StoredSearch(
            latents=latent_space_to_json(self._space),
            members={name: latent.tolist() for name, latent in self._members.items()},
            budget=self.budget,
            strategy=self.strategy,
            rng_state=dict(self._rng.bit_generator.state),
            asked_latents=self._asked_latents,
            history=[(latent.tolist(), score) for latent, score in self.history],
            strategy_state=self._optimizer.to_stored(),
        )
        save_search(Path(path), stored, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        stored = load_search(Path(path))
        search = cls.__new__(cls)
        search.budget = stored.budget
        search.strategy = stored.strategy
        search._asked_latents = stored.asked_latents
        if isinstance(stored.strategy_state, StoredEvolution):
            search._optimizer = Evolution.from_stored(stored.strategy_state)
        else:
            search._optimizer = GaussianProcess.from_stored(stored.strategy_state)
        with wrap_file_errors(path, "a saved search"):
            space = latent_space_from_json(stored.latents)
            search._space = space
            search._members = {name: validate_latent(space, latent) for name, latent in stored.members.items()}
            search.history = [(validate_latent(space, latent), score) for latent, score in stored.history]
            search._rng = np.random.default_rng()
            search._rng.bit_generator.state = stored.rng_state
        return search

    def _resolve_latent(self, member: LatentLike) -> Float[np.ndarray, " latent"]:
        if not isinstance(member, str):
            return validate_latent(self._space, member)
        if member not in self._members:
            raise make_unknown_name_error("member", member, self._members)
        return self._members[member]

    def _find_asked_latent(self, latent: Float[np.ndarray, " latent"]) -> list[float]:
        for asked_latent in reversed(self._asked_latents):
            if np.abs(latent - asked_latent).max() < _LATENT_TOLERANCE:
                return asked_latent
        raise InputError(f"The search never asked for the latent {latent}. Pass `tell` one that `ask` returned.")

    def _list_candidates(self, among: Sequence[LatentLike] | None) -> list[list[float]]:
        if among is None and self._space.is_finite:
            return list(np.eye(self._space.size).tolist())
        if among is None:
            latents = list(self._space.sample(_CANDIDATE_COUNT, self._rng))
            if self._space.anchor is not None:
                latents.append(self._space.anchor)
        elif isinstance(among, str):
            latents = list(self._members.values()) if among == "members" else [self._resolve_latent(among)]
        else:
            latents = [self._resolve_latent(member) for member in among]
        if not latents:
            raise InputError(f"among={among!r} gives no members to search among.")
        return list(np.unique(latents, axis=0).tolist())


def _read_export(path: Path) -> tuple[LatentSpace, dict[str, Float[np.ndarray, " latent"]]]:
    """Read the latent space and the members' latents from the JSON file of an export."""
    if not path.is_file() or path.suffix != ".json":
        raise InputError(f"{path} is not the JSON file of an export. For a run, pass manyways.load(run).")
    with wrap_file_errors(path, "the JSON file of an export"):
        metadata = json.loads(path.read_bytes())
        if metadata["baked_latent"] is not None:
            raise InputError(f"{path} has one member baked in, so it takes no latent. Export without --member.")
        space = latent_space_from_json(metadata["latents"])
        return space, {name: validate_latent(space, member["latent"]) for name, member in metadata["members"].items()}


def _validate_score(score: float | None) -> float:
    try:
        value = math.nan if score is None else float(score)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"score must be one finite number; got {score!r}. For an aborted trial, pass failed=True. "
            "The search is unchanged."
        )
    return value
