"""The JSON document that describes an export's inputs, outputs and members."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from manyways.core.latents import latent_space_to_json
from manyways.core.space_layout import Layout
from manyways.evaluation.verdict import build_verdict
from manyways.exporters.export_function import ExportRequest
from manyways.exporters.interface import ExportInterface
from manyways.policy.family import Family

_METADATA_FORMAT = 1
_TEST_VECTOR_COUNT = 3
_COEFFICIENT_DIGITS = 6
# A table takes a search for each row. An environment's own features count as named up to this number.
_MAX_TABULATED_ENV_FEATURES = 16
# A JSON string contains no line break, so this never matches inside users' text.
_NUMBER_LIST_PATTERN = re.compile(r"\[\n[-+.,\de\s]+\]")


def render_export_metadata(
    request: ExportRequest, interface: ExportInterface, outputs: Mapping[str, np.ndarray]
) -> str:
    """Describe the export. The first sample inputs and their `outputs` become its test vectors."""
    family = request.family
    spec = family.policy.spec
    calibration = family.skill_calibration
    member_latents = {name: member.latent for name, member in family.members.items()}
    inputs = interface.supplied_inputs
    if interface.generates_noise:
        outputs = {name: values for name, values in outputs.items() if name.startswith("deterministic_")}
    metadata = {
        "format": _METADATA_FORMAT,
        "opset": interface.opset,
        "env": family.config.get("env"),
        "inputs": {name: _describe_input(values) for name, values in inputs.items()},
        "observation": _describe_parts(spec.obs, [size for _, size in spec.obs.part_sizes]),
        "action": _describe_parts(spec.actions, [math.prod(space.shape) for _, space in spec.actions.parts]),
        **interface.metadata,
        "contexts": [{"name": name, "low": bounds.low, "high": bounds.high} for name, bounds in spec.contexts],
        "latents": latent_space_to_json(family.latents),
        "baked_latent": None if request.fixed_latent is None else request.fixed_latent.tolist(),
        "baked_skill": request.fixed_skill,
        "skill_calibration": calibration and calibration.as_json(member_latents),
        "verdict": build_verdict(family).as_json(),
        "members": {name: member.as_json() for name, member in family.members.items()},
        "feature_ranges": family.feature_map and dict(family.feature_map.ranges),
        "feature_map": describe_feature_map(family),
        "test_vectors": {name: values[:_TEST_VECTOR_COUNT].tolist() for name, values in {**inputs, **outputs}.items()},
    }
    return _NUMBER_LIST_PATTERN.sub(lambda match: "".join(match[0].split()), json.dumps(metadata, indent=1))


def describe_feature_map(family: Family) -> dict[str, Any] | None:
    """Return the map from latents to features, with tables from targets to latents if the features are named."""
    feature_map = family.feature_map
    if feature_map is None:
        return None
    names = feature_map.ranges.keys()
    has_env_names = len(names) <= _MAX_TABULATED_ENV_FEATURES and names.isdisjoint(family.policy.spec.obs.names)
    if family.config.get("features") or has_env_names:
        description = feature_map.as_json()
    else:
        description = feature_map.to_stored().model_dump(mode="json") | {"tables": {}}
    description["feature_coefficients"] = [
        [float(f"{value:.{_COEFFICIENT_DIGITS}g}") for value in row] for row in description["feature_coefficients"]
    ]
    return description


def _describe_input(values: np.ndarray) -> dict[str, Any]:
    return {"size": values[0].size, "shape": values.shape[1:], "type": str(values.dtype)}


def _describe_parts(layout: Layout, sizes: Sequence[int]) -> list[dict[str, Any]]:
    parts = []
    start = 0
    for (key, space), size in zip(layout.parts, sizes, strict=True):
        parts.append({"key": key, "space": type(space).__name__, "shape": space.shape, "start": start, "size": size})
        start += size
    return parts
