"""What the server sends to the page: the state after each change, and the frames."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from pydantic_core import to_json

from manyways.core.formatting import format_number
from manyways.core.latents import Ball
from manyways.core.observation_layout import MASK_KEY
from manyways.core.palette import get_series_color
from manyways.core.task import Task
from manyways.policy.family import Family, Member
from manyways.viewer.panel import Panel, SharedSettings
from manyways.viewer.session import Session

_MAX_SHOWN_FEATURES = 6  # more are shown if they have targets
_MAX_TARGET_MISS = 0.1  # as a fraction of the feature's range


def describe_session(session: Session) -> dict[str, object]:
    shared = session.shared
    family = shared.family
    task = shared.task
    subtitle = f"{task.name} · {family.config['method']} · {family.summary.get('steps', 0):,} steps"
    return {
        "title": Path(family.source_path).resolve().name if family.source_path else "Unsaved family",
        "subtitle": subtitle,
        "is_paused": shared.is_paused,
        "is_deterministic": shared.is_deterministic,
        "speed": shared.speed,
        "agent_count": task.spec.agents,
        "is_turn_based": task.spec.turn_based,
        "has_skill": family.skill_calibration is not None,
        "has_finite_latents": family.latents.is_finite,
        "latent_axes": _list_axis_names(shared),
        "feature_ranges": [
            {"name": name, "low": low, "high": high} for name, (low, high) in _get_slider_ranges(family).items()
        ],
        "contexts": [
            {"name": name, **context_range._asdict(), "value": shared.fixed_contexts.get(name)}
            for name, context_range in task.ranges.items()
            if context_range.low < context_range.high
        ],
        "members": [
            {"name": name, "latent": member.latent.tolist(), "description": describe_results(member)}
            for name, member in family.members.items()
        ],
        "max_panel_count": session.max_panel_count,
        "colors": [get_series_color(index) for index in range(session.max_panel_count)],
        "panels": [_describe_panel(panel, shared) for panel in session.panels],
        "human": _describe_human(session.panels),
    }


def describe_results(member: Member) -> str:
    if member.mean_return is None:
        return ""
    quality = "" if member.quality is None else f", quality {format_number(member.quality, member.quality_margin)}"
    return f"Return {format_number(member.mean_return, member.margin)}{quality} on {member.episodes} episodes."


def encode_frame(session: Session) -> bytes:
    """Return the length of a JSON header, the header, and the JPEG of each panel."""
    images = [panel.render() or b"" for panel in session.panels]
    entries = [
        _describe_episode(panel, session.shared) | {"image_bytes": len(image)}
        for panel, image in zip(session.panels, images, strict=True)
    ]
    header = to_json(entries, inf_nan_mode="null")
    return b"".join([struct.pack(">I", len(header)), header, *images])


def _get_slider_ranges(family: Family) -> dict[str, tuple[float, float]]:
    feature_map = family.feature_map
    if feature_map is None:
        return {}
    return {
        name: (low, high)
        for name, (low, high) in feature_map.ranges.items()
        if low < high and name not in feature_map.unmoved_features
    }


def _list_axis_names(shared: SharedSettings) -> list[str]:
    space = shared.family.latents
    feature_names = shared.task.feature_names
    if isinstance(space, Ball) and shared.family.config["method"] == "preference" and space.size == len(feature_names):
        return [f"preference for {name}" for name in feature_names]
    return [f"latent {axis}" if space.is_finite else f"latent[{axis}]" for axis in range(space.size)]


@lru_cache(maxsize=1)  # every frame needs it
def _rank_features(family: Family, task: Task) -> list[str]:
    """Put features with a slider first. Observation entries follow by how much the members differ in them."""
    names = [name for name in task.feature_names if not name.startswith(f"{MASK_KEY}[")]
    members = [member for member in family.members.values() if member.features.keys() >= set(names)]
    if members and not (task.selected_features or task.spec.features):
        names.sort(key=lambda name: -float(np.std([member.features[name] for member in members])))
    ranges = _get_slider_ranges(family)
    return sorted(names, key=lambda name: name not in ranges)


def _list_shown_features(panel: Panel, shared: SharedSettings) -> list[str]:
    names = _rank_features(shared.family, shared.task)
    return [name for index, name in enumerate(names) if index < _MAX_SHOWN_FEATURES or name in panel.style.targets]


def _describe_panel(panel: Panel, shared: SharedSettings) -> dict[str, object]:
    style = panel.style
    feature_map = shared.family.feature_map
    predicted = feature_map.predict_features(style.latent) if feature_map else {}
    misses_targets = style.member is None and any(
        abs(predicted[name] - style.targets[name]) > _MAX_TARGET_MISS * (high - low)
        for name, (low, high) in _get_slider_ranges(shared.family).items()
        if name in style.targets
    )
    return {
        "id": panel.id,
        "member": style.member,
        "latent": style.latent.tolist(),
        "targets": dict(style.targets),
        "predicted_features": predicted,
        "misses_targets": misses_targets,
        "skill": panel.skill,
        "opponent": panel.opponent,
        "features": _list_shown_features(panel, shared),
    }


def _describe_human(panels: Sequence[Panel]) -> dict[str, object] | None:
    for panel in panels:
        if human := panel.human:
            return {
                "panel_id": panel.id,
                "agent_index": human.agent_index,
                "waits_for_move": human.waits_for_move,
                "controls": [{"label": control.label, "key": control.key} for control in human.scheme.controls],
            }
    return None


def _describe_episode(panel: Panel, shared: SharedSettings) -> dict[str, object]:
    statistics = panel.statistics
    episode = panel.episode
    columns = {
        "current": statistics.compute_features(panel.feature_agents),
        "mean": statistics.mean_features,
        "latest": statistics.latest_features[panel.feature_agents].mean(0),
    }
    features = {
        name: {key: float(values[shared.task.feature_names.index(name)]) for key, values in columns.items()}
        for name in _list_shown_features(panel, shared)
    }
    legal_controls = None
    if human := panel.human:
        is_acting = episode.is_acting[human.agent_index]
        legal_controls = human.scheme.list_legal_controls(episode.get_mask(human.agent_index)) if is_acting else []
    return {
        "id": panel.id,
        "step_count": episode.step_count,
        "episode_count": statistics.episode_count,
        "is_over": episode.is_over,
        "is_waiting": panel.is_waiting_for_human,
        "return": {"current": statistics.compute_return(panel.return_agents), "mean": statistics.mean_return},
        "features": features,
        "legal_controls": legal_controls,
    }
