"""Fallback frames for an environment that cannot render: time series of the features that differ most."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageFont

from manyways.reports.video import Frame

_WIDTH = 480
_HEIGHT = 320
_PADDING = 10
_FONT_SIZE = 16
_LINE_WIDTH = 3
_MAX_LABEL_LENGTH = 60
_COLORS = ("#2563eb", "#d9480f", "#2b8a3e", "#9c36b5")
_BASELINE_COLOR = "#dee2e6"
_CLIP_STDS = 3  # the y axis covers this many standard deviations on each side of the mean
# As fractions of a panel's height:
_BASELINE_POSITION = 0.58
_AMPLITUDE = 0.38

FeatureSeries = Float[np.ndarray, "frames features"]


class FeatureAxes(NamedTuple):
    """The panels and their axes, which all clips of a report share."""

    names: dict[int, str]  # by feature index, in the order of the panels
    mean: Float[np.ndarray, " features"]
    std: Float[np.ndarray, " features"]
    frame_count: int

    @classmethod
    def fit(cls, series: Sequence[FeatureSeries], feature_names: Sequence[str]) -> Self:
        """Choose the features whose means differ most between the entries of `series`."""
        series = [features for features in series if len(features)] or [np.zeros((1, len(feature_names)))]
        all_frames = np.concatenate(series)
        std = np.where(all_frames.std(0) > 0, all_frames.std(0), 1)
        differences = np.std([features.mean(0) for features in series], 0) / std
        indices = np.argsort(-differences, kind="stable")[: len(_COLORS)].tolist()
        return cls({index: feature_names[index] for index in indices}, all_frames.mean(0), std, max(map(len, series)))


def render_feature_frames(features: FeatureSeries, axes: FeatureAxes) -> Iterator[Frame]:
    """Yield the empty plot, then one frame per row of `features`."""
    feature_indices = list(axes.names)
    panel_count = len(feature_indices)
    panel_height = _HEIGHT / panel_count
    offsets = np.clip((features - axes.mean) / (_CLIP_STDS * axes.std), -1, 1)[:, feature_indices]
    y = panel_height * (np.arange(panel_count) + _BASELINE_POSITION - _AMPLITUDE * offsets)
    x = _PADDING + (_WIDTH - 2 * _PADDING) * np.arange(len(features)) / max(axes.frame_count, len(features))

    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(_FONT_SIZE)
    for panel, feature_index in enumerate(feature_indices):
        baseline_y = panel_height * (panel + _BASELINE_POSITION)
        label = axes.names[feature_index][:_MAX_LABEL_LENGTH]
        canvas.line([0, baseline_y, _WIDTH, baseline_y], _BASELINE_COLOR)
        canvas.text((_PADDING, panel_height * panel + 2), label, _COLORS[panel], font)
    yield np.array(image)
    for step in range(len(features)):
        previous = max(step - 1, 0)
        for panel in range(panel_count):
            canvas.line([x[previous], y[previous, panel], x[step] + 1, y[step, panel]], _COLORS[panel], _LINE_WIDTH)
        yield np.array(image)
