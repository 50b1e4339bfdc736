"""Trains and measures the seeds of an experiment that have no stored result."""

import hashlib
import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from manyways.api.loading import PathLike, load
from manyways.builders.import_paths import use_user_import_paths
from manyways.builders.registry import list_built_in_envs
from manyways.config.recipes import load_recipes
from manyways.config.schema import METHODS, Config
from manyways.core.config_base import unflatten_keys
from manyways.core.errors import InputError, make_unknown_name_error
from manyways.core.formatting import sanitize_file_name
from manyways.experiments import (
    adap_toy_tasks,
    farmworld,
    gymnasium_tasks,
    locomotion,
    point,
    quality_threshold,
    racing,
    soccer,
)
from manyways.experiments.experiment import PINNED_SETTINGS, Experiment, Families
from manyways.experiments.results import PAGE_FILE_TYPE, RESULTS_ARGUMENT, Result, render_results_page
from manyways.numerics.jax_config import use_jax_settings
from manyways.storage.guarded_write import check_replaceable, write_files
from manyways.sweeps.executor import SweepExecutor
from manyways.sweeps.grid import resolve_group_configs

EXPERIMENTS = {
    name: experiment
    for module in (adap_toy_tasks, farmworld, soccer, point, locomotion, racing, quality_threshold, gymnasium_tasks)
    for name, experiment in module.EXPERIMENTS.items()
}
# Most measurements need no selected members, and a report would double the duration of a short run.
_BASE_OVERRIDES = {"report": False, "offer": 0}
_SIGNIFICANT_DIGITS = 5
_DIGEST_LENGTH = 8

_RunConfigs = Mapping[str, Mapping[int, Config]]  # by run label, then by seed


def catalogue() -> dict[str, dict[str, str]]:
    """Return the built-in environments, recipes, methods and experiments, each with a one-line description."""
    return {
        "environments": list_built_in_envs(),
        "recipes": {name: recipe["about"] for name, recipe in load_recipes().items()},
        "methods": dict(METHODS),
        "experiments": {name: experiment.question for name, experiment in EXPERIMENTS.items()},
    }


@use_jax_settings()
@use_user_import_paths()
def reproduce(
    names: str | Sequence[str] | None = None,
    *,
    out: PathLike = "runs/reproduce",
    results: PathLike | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> dict[str, Result]:
    """Train and measure the experiments `names` (default: all), and evaluate the papers' claims.

    Run directories are created under `out`. Each experiment's values are written to NAME.json in `results` (default:
    `out`), and all tables to README.md there. A seed that has a result with the same settings is not trained again.
    `workers` and `ray` are as in `manyways.sweep`.
    """
    names = [names] if isinstance(names, str) else list(names or EXPERIMENTS)
    for name in names:
        if name not in EXPERIMENTS:
            raise make_unknown_name_error("experiment", name, EXPERIMENTS)
    if not seeds:
        raise InputError(f"seeds must contain at least one seed; got {seeds!r}.")
    results_directory = Path(results or out)
    page_path = results_directory / "README.md"
    check_replaceable(page_path, PAGE_FILE_TYPE, RESULTS_ARGUMENT)

    # Validate every experiment before training any.
    results_by_name = {name: Result.load(results_directory, name, EXPERIMENTS[name]) for name in names}
    configs_by_name = {name: resolve_configs(EXPERIMENTS[name], seeds) for name in names}
    for name, result in results_by_name.items():
        _check_stored_settings(result, _get_settings(configs_by_name[name]), results_directory)

    for name, result in results_by_name.items():
        configs = configs_by_name[name]
        result.settings = _get_settings(configs)
        pending_seeds = [seed for seed in dict.fromkeys(seeds) if seed not in result.rows]
        _train_runs(configs, pending_seeds, Path(out), SweepExecutor(workers, ray, progress))
        results_directory.mkdir(parents=True, exist_ok=True)
        for seed in pending_seeds:
            families = {label: load(_get_run_path(Path(out), by_seed[seed])) for label, by_seed in configs.items()}
            _measure_seed(result, seed, families)
            result.save(results_directory)
        page = render_results_page(results_directory, EXPERIMENTS)
        write_files({page_path: (page.encode(), PAGE_FILE_TYPE)}, RESULTS_ARGUMENT)
    return results_by_name


def resolve_configs(experiment: Experiment, seeds: Sequence[int]) -> _RunConfigs:
    """Return the complete config of each run of `experiment`, by run label and then by seed."""
    base_overrides = _BASE_OVERRIDES if experiment.follows_defaults else {**_BASE_OVERRIDES, **PINNED_SETTINGS}
    configs = {}
    for label, overrides in experiment.runs.items():
        tables = [unflatten_keys({**base_overrides, **overrides, "seed": seed}) for seed in dict.fromkeys(seeds)]
        configs[label] = {config.seed: config for config in resolve_group_configs(tables)}
    return configs


def _dump_without_seed(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.as_dict().items() if key != "seed"}


def _get_settings(configs: _RunConfigs) -> dict[str, dict[str, Any]]:
    return {label: _dump_without_seed(next(iter(by_seed.values()))) for label, by_seed in configs.items()}


def _check_stored_settings(result: Result, expected_settings: Mapping[str, Any], results_directory: Path) -> None:
    if not result.rows:
        return
    # Parsing fills in the settings that were added after the result was stored.
    stored_settings = {label: _dump_without_seed(Config.parse(table)) for label, table in result.settings.items()}
    if stored_settings != expected_settings:
        raise InputError(
            f"{results_directory / result.name}.json was measured with other settings than the experiment's current "
            f"ones. Delete it, or pass a different {RESULTS_ARGUMENT}."
        )


def _get_run_path(output_directory: Path, config: Config) -> Path:
    """Return a path derived from the settings, so that experiments share their identical runs."""
    settings_json = json.dumps(_dump_without_seed(config), sort_keys=True)
    digest = hashlib.sha256(settings_json.encode()).hexdigest()[:_DIGEST_LENGTH]
    _, _, env_name = config.env.rpartition(":")
    return output_directory / sanitize_file_name(f"{env_name}-{config.method}-{digest}") / f"seed-{config.seed}"


def _train_runs(configs: _RunConfigs, seeds: Sequence[int], output_directory: Path, executor: SweepExecutor) -> None:
    groups = [
        {_get_run_path(output_directory, by_seed[seed]): by_seed[seed] for seed in seeds}
        for by_seed in configs.values()
    ]
    if failures := executor.train_groups(groups):
        path, message = next(iter(failures.items()))
        raise InputError(f"{path} failed: {message}")


def _measure_seed(result: Result, seed: int, families: Families) -> None:
    """Add the metrics of `families`, and the commit and machine that produced them, to `result`."""
    result.rows[seed] = {
        label: {column: float(f"{float(value):.{_SIGNIFICANT_DIGITS}g}") for column, value in row.items()}
        for label, row in result.experiment.measure(families).items()
    }
    machines = sorted({family.summary["machine"] for family in families.values()})
    result.origins[seed] = {"commit": _describe_revision(), "machine": " and ".join(machines)}


def _describe_revision() -> str:
    """Return the commit if the package is in a Git checkout, else the package version."""

    def run_git(*arguments: str) -> str:
        process = subprocess.run(["git", *arguments], cwd=Path(__file__).parent.parent, capture_output=True, text=True)
        return process.stdout.strip()

    if not shutil.which("git") or not run_git("ls-files", "__init__.py"):
        return f"version {version('manyways')}"
    suffix = " with changes" if run_git("status", "--short", ".") else ""
    return f"commit {run_git('rev-parse', '--short', 'HEAD')}{suffix}"
