"""The sweep file, and its expansion into groups of runs."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field

from manyways.builders.inactive_settings import InactiveSetting, list_inactive_settings
from manyways.builders.run_spec import RunSpec, resolve_run_spec
from manyways.config.file_references import resolve_file_references
from manyways.config.files import read_run_config, read_toml
from manyways.config.schema import METHOD_TABLES, Config
from manyways.core.config_base import Settings, deep_merge, flatten_keys, unflatten_keys
from manyways.core.errors import InputError
from manyways.core.formatting import sanitize_file_name
from manyways.learners.registry import LEARNERS
from manyways.pipeline.training import check_can_train_together
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory
from manyways.sweeps.executor import SweepExecutor

MAX_RUNS = 10_000


class SweepSettings(Settings):
    """The keys that a sweep file has in addition to those of a config."""

    seeds: tuple[int, ...] = Field((0, 1, 2), min_length=1)
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    together: bool = False  # train a group's seeds as one vectorized run
    files: tuple[str, ...] = ()  # glob patterns of additional files to upload to a cluster
    gpus: float = Field(0, ge=0)  # requested from a cluster for each job

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        return cls.parse({key: document[key] for key in cls.model_fields if key in document})


@dataclass(frozen=True)
class SweepGroup:
    """The results of runs that differ only in their seeds."""

    name: str
    runs: list[Path]
    summaries: list[dict[str, Any]]  # of the runs that finished
    failures: dict[str, str]  # error messages, by run directory


class _GridPoint(NamedTuple):
    """One group of a sweep."""

    variant_name: str
    shared_settings: dict[str, Any]  # from the top level of the file, with its grid
    variant_settings: dict[str, Any]  # from the variant, with its grid
    run_settings: list[dict[str, Any]]  # for each seed


def run_sweep(sweep_file: Path, output_directory: Path, executor: SweepExecutor) -> list[SweepGroup]:
    document = read_toml(sweep_file)
    settings = SweepSettings.from_document(document)
    points = _expand_points(document)
    groups: dict[str, dict[Path, Config]] = {}
    inactive_settings: dict[str, list[InactiveSetting]] = {}
    names_by_training: dict[str, str] = {}
    for name, point in points.items():
        spec = _resolve_group_spec(resolve_file_references(point.run_settings[0], sweep_file), settings.together)
        inactive_settings[name] = list_inactive_settings(spec.config, spec.user_code, spec.task, spec.method)
        training_key = repr((point.variant_name, _get_active_values(spec.config, inactive_settings[name])))
        first_name = names_by_training.setdefault(training_key, name)
        if first_name != name and not (output_directory / name).exists():  # an earlier release trained such groups
            warnings.warn(f"The group {name} is skipped: its runs would equal those of {first_name}.", stacklevel=2)
            continue
        groups[name] = {}
        for seed, run_settings in zip(settings.seeds, point.run_settings, strict=True):
            directory = RunDirectory(output_directory / name / f"seed-{seed}")
            groups[name][directory.path] = _keep_stored_defaults(directory, _with_seed(spec.config, seed), run_settings)
    _check_settings_take_effect(points, inactive_settings)
    executor = replace(executor, file_patterns=settings.files, gpus_per_job=settings.gpus)
    errors = executor.train_groups(list(groups.values()), settings.together)
    return [
        SweepGroup(
            name=name,
            runs=list(runs),
            summaries=[_load_summary(path) for path in runs if path not in errors],
            failures={str(path): errors[path] for path in runs if path in errors},
        )
        for name, runs in groups.items()
    ]


def expand_grid(document: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Cross the variants, the grid and the seeds. Return the settings of each run, by group name."""
    return {name: point.run_settings for name, point in _expand_points(document).items()}


def resolve_group_configs(run_settings: Sequence[Mapping[str, Any]]) -> list[Config]:
    """Return the complete config of each run of a group, so that invalid settings raise before any training."""
    config = _resolve_group_spec(run_settings[0], together=False).config
    return [_with_seed(config, settings["seed"]) for settings in run_settings]


def _expand_points(document: Mapping[str, Any]) -> dict[str, _GridPoint]:
    sweep = SweepSettings.from_document(document)
    if len(set(sweep.seeds)) < len(sweep.seeds):
        raise InputError(f"seeds must be unique, because each names a run directory; got {list(sweep.seeds)}.")
    base = {key: value for key, value in document.items() if key not in SweepSettings.model_fields}
    if "format" in document and "seeds" in document:
        base.pop("seed", None)  # a config that a run stored always has one
    shared_axes = _parse_axes(sweep.grid)
    points: dict[str, _GridPoint] = {}
    for variant_name, variant in (sweep.variants or {"": {}}).items():
        variant_axes = _parse_axes(variant.get("grid", {}))
        variant_base = {key: value for key, value in variant.items() if key != "grid"}
        axes = shared_axes | variant_axes
        _check_keys_are_not_overridden(base, variant_name, variant_base, axes)
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            name = _format_group_name(variant_name, point)
            if name in points:
                raise InputError(f"Two groups of the sweep have the directory name {name!r}. Remove or rename one.")
            shared_point = unflatten_keys({key: value for key, value in point.items() if key not in variant_axes})
            variant_point = unflatten_keys({key: point[key] for key in variant_axes})
            variant_settings = deep_merge(variant_base, variant_point)
            # The comparison page shows no clips, and `manyways report` records them on demand.
            settings = deep_merge(deep_merge({"clips": False} | base, shared_point), variant_settings)
            run_settings = [settings | {"seed": seed} for seed in sweep.seeds]
            is_stored_config = "format" in document  # it lists every key, whether or not the run used it
            shared_settings = deep_merge({} if is_stored_config else base, shared_point)
            points[name] = _GridPoint(variant_name, shared_settings, variant_settings, run_settings)
            if len(points) * len(sweep.seeds) > MAX_RUNS:
                raise InputError(f"The sweep exceeds the limit of {MAX_RUNS:,} runs.")
    return points


def _check_keys_are_not_overridden(
    base: Mapping[str, Any], variant_name: str, variant: Mapping[str, Any], axes: Mapping[str, Any]
) -> None:
    for prefix, settings in (("", base), ("grid.", axes), (f"variants.{variant_name}.", variant)):
        if "seed" in settings:
            raise InputError(
                f"The setting {prefix}seed has no effect in a sweep. List the seeds, as in: seeds = [1, 2]"
            )
    for key in flatten_keys(variant):
        if key in axes:
            raise InputError(
                f"The setting variants.{variant_name}.{key} has no effect, because grid.{key} replaces it. To exempt "
                f"the variant from the grid, give it its own grid.{key} with one value."
            )


def _check_settings_take_effect(
    points: Mapping[str, _GridPoint], inactive_settings: Mapping[str, Sequence[InactiveSetting]]
) -> None:
    """Raise InputError for a key that has no effect in any group that it was set for: all, or those of a variant."""
    messages_by_setting: dict[tuple[str | None, str], list[str | None]] = defaultdict(list)
    for name, point in points.items():
        for scope, settings in ((None, point.shared_settings), (point.variant_name, point.variant_settings)):
            messages = {
                key: setting.describe(key) for setting in inactive_settings[name] for key in setting.find_keys(settings)
            }
            for key in flatten_keys(settings):
                messages_by_setting[scope, key].append(messages.get(key))
    for (scope, _), group_messages in messages_by_setting.items():
        if all(group_messages):
            raise InputError(f"variants.{scope}: {group_messages[0]}" if scope else group_messages[0])


def _get_active_values(config: Config, inactive_settings: Sequence[InactiveSetting]) -> dict[str, Any]:
    values = config.as_dict()
    inactive_keys = {key for setting in inactive_settings for key in setting.find_keys(values)}
    return {key: value for key, value in flatten_keys(values).items() if key not in inactive_keys}


def _resolve_group_spec(settings: Mapping[str, Any], together: bool) -> RunSpec:
    if "env" not in settings:
        raise InputError("The sweep file requires the key `env`.")
    run_spec = resolve_run_spec(settings)
    if together:
        check_can_train_together(run_spec)
    return run_spec


def _keep_stored_defaults(directory: RunDirectory, config: Config, settings: Mapping[str, Any]) -> Config:
    """Return the config of the run in `directory` if an earlier release started it with the same `settings`."""
    if not directory.has_generated_config:
        return config
    stored_table = read_run_config(directory)
    stored_config = Config.parse(stored_table)
    if stored_table.keys() >= stored_config.as_dict().keys():  # only an earlier release's config lacks keys
        return config
    stored_values, values = (flatten_keys(run.model_dump()) for run in (stored_config, config))
    unused_tables = {*METHOD_TABLES, *LEARNERS} - stored_table.keys()
    compared_keys = [key for key in flatten_keys(settings) if key.partition(".")[0] not in unused_tables]
    if any(stored_values.get(key) != values.get(key) for key in compared_keys):
        return config
    warnings.warn("Runs that an earlier release started keep its defaults, and new runs get this one's.", stacklevel=2)
    return stored_config


def _with_seed(config: Config, seed: int) -> Config:
    return Config.parse(config.as_dict() | {"seed": seed})


def _parse_axes(grid: object) -> dict[str, list[Any]]:
    """Return the grid's values by dotted key, whether TOML parsed `ppo.epochs` as one key or as a nested table."""
    if not isinstance(grid, Mapping):
        raise InputError(f"grid must be a table of lists; got {grid!r}.")
    axes = flatten_keys(grid)
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"grid.{key} must be a list of at least one value; got {values!r}.")
    return axes


def _format_group_name(variant_name: str, point: Mapping[str, object]) -> str:
    parts = [variant_name, *(f"{key}={value}" for key, value in point.items())]
    return sanitize_file_name("_".join(filter(None, parts))) or "all"


def _load_summary(path: Path) -> dict[str, Any]:
    family = Family.load(path)
    member_count = len(family.members) if "learned" in family.summary else None
    return {**family.summary, "members": member_count}
