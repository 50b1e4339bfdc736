"""Resolves the `features` of a config against what an environment provides."""

from dataclasses import replace

from manyways.config.code_references import is_code_reference
from manyways.config.schema import Config
from manyways.core.errors import InputError, make_unknown_name_error
from manyways.core.features import Feature, FeatureSource, parse_feature_expression
from manyways.core.task import Task


def list_info_keys(config: Config) -> dict[str, bool]:
    """Return the `info` keys that the features read, each with whether every step must have it."""
    is_required: dict[str, bool] = {}
    for text in config.features:
        if not isinstance(text, str) or is_code_reference(text):
            continue
        feature = parse_feature_expression(text) or Feature(text, "mean", (text,))
        for source in feature.sources:
            if isinstance(source, str):
                is_required[source] = is_required.get(source, False) or feature.aggregation == "mean"
    return is_required


def resolve_features(config: Config, task: Task) -> tuple[Feature, ...]:
    """Return `config.features` without duplicates. An array-valued name expands to one feature for each entry."""
    features: list[Feature] = []
    for entry in config.features:
        if isinstance(entry, str) and is_code_reference(entry):
            features += map(_build_function_feature, task.spec.features)
        elif isinstance(entry, str) and (expression := parse_feature_expression(entry)):
            sources = tuple(_resolve_scalar_source(source, task) for source in expression.sources)
            features.append(replace(expression, sources=sources))
        else:
            features += map(task.build_mean_feature, _resolve_source(entry, task))
    features = list(dict.fromkeys(features))
    names = [feature.name for feature in features]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two different features are named {duplicates[0]!r}. Give one another label.")
    return tuple(features)


def _build_function_feature(key: str) -> Feature:
    """A feature function's key such as "total(fuel)" says how its own values are aggregated."""
    expression = parse_feature_expression(key)
    if expression is None or len(expression.sources) != 1:
        return Feature(key, "mean", (key,))
    return replace(expression, sources=(key,))


def _resolve_source(source: FeatureSource, task: Task) -> list[FeatureSource]:
    if isinstance(source, int):
        size = task.obs.size
        if not -size <= source < size:
            raise InputError(f"The feature index {source} is outside the observation, which has {size} entries.")
        return [source % size]
    matches: list[FeatureSource] = [
        name for name in task.spec.features if name == source or name.startswith(f"{source}[")
    ]
    if not matches:
        raise make_unknown_name_error("feature", source, task.spec.features)
    return matches


def _resolve_scalar_source(source: FeatureSource, task: Task) -> FeatureSource:
    matches = _resolve_source(source, task)
    if len(matches) > 1:
        raise InputError(f"A feature expression takes single numbers, but {source!r} has {len(matches)} entries.")
    return matches[0]
