"""The JSON file of a saved latent search. The models' field names are the file format."""

import json
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from manyways.core.errors import InputError, wrap_file_errors
from manyways.storage.atomic import write_atomically
from manyways.storage.contents import FileContents
from manyways.storage.guarded_write import FileType, guard_write
from manyways.storage.headers import StoredModel
from manyways.storage.migrations import get_current_format, migrate

_FORMAT_KEY = "manyways_search"
_SEARCH_FILE = FileType("a saved search", json.dumps(_FORMAT_KEY).encode())


class StoredGaussianProcess(StoredModel):
    candidates: list[list[float]]
    pending_indices: list[int]
    evaluated_indices: list[int]
    scores: list[float | None]


class StoredEvolution(StoredModel):
    generation: int
    population: list[tuple[float, list[float]]]
    failed_latents: list[list[float]]


class StoredSearch(StoredModel):
    latents: dict[str, Any]  # parsed by latent_space_from_json
    members: dict[str, list[float]]
    budget: PositiveInt
    strategy: str
    rng_state: dict[str, Any]
    asked_latents: list[list[float]]
    history: list[tuple[list[float], float | None]]
    strategy_state: StoredGaussianProcess | StoredEvolution


def save_search(path: Path, search: StoredSearch, overwrite: bool) -> None:
    """Write `search`. Unless `overwrite` is true, a search at `path` is replaced only by a continuation of it."""
    document = {_FORMAT_KEY: get_current_format("search"), **search.model_dump()}
    with guard_write(path, _SEARCH_FILE, "path"):
        stored_trials = load_search(path).history if path.exists() and not overwrite else []
        if search.history[: len(stored_trials)] != stored_trials:
            raise InputError(
                f"Writing would replace {path}, which has trials that this search lacks. Continue that search with "
                "Search.load, or pass a different path, or overwrite=True."
            )
        write_atomically(path.resolve(), json.dumps(document).encode())


def load_search(path: Path) -> StoredSearch:
    with wrap_file_errors(path, "a saved search"):
        document = json.loads(path.read_bytes())
        version = document.pop(_FORMAT_KEY)
        return StoredSearch.model_validate(migrate("search", version, FileContents(document), path).header)
