"""Plotly figures as JSON data. Plotly interprets markup in labels, so user text must pass through `escape_label`."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

Figure = dict[str, Any]
Trace = dict[str, Any]
MetricsLog = Sequence[Mapping[str, Any]]  # the records of metrics.jsonl

GRAY = "#98a2ae"  # these colors suit both themes
LARGE_MARKER_SIZE = 13
_REFERENCE_LINE_COLOR = "#7d8794"
_MAX_CURVE_POINTS = 60


def escape_label(text: str) -> str:
    """Escape HTML tags and Plotly's `%{...}` template syntax."""
    return html.escape(text, quote=False).replace("%{", "&#37;{")


def make_figure(traces: Sequence[Trace], x_title: str, y_title: str, **layout: object) -> Figure:
    """Return Plotly's data and layout, and a legend for the page to render as HTML, which can wrap long names."""
    axes = {
        axis: {"title": {"text": escape_label(title)}, "zeroline": False, "automargin": True}
        for axis, title in (("xaxis", x_title), ("yaxis", y_title))
    }
    legend = dict.fromkeys((trace["meta"], trace["line"]["color"], trace.get("text", "")) for trace in traces)
    return {
        "data": list(traces),
        "layout": axes | layout,
        "legend": list(legend),
        "description": f"Chart of {y_title} against {x_title}",
    }


def make_reference_line(y: float, text: str) -> dict[str, Any]:
    """Return a Plotly shape: a labeled, dashed horizontal line at `y`."""
    font = {"size": 12, "color": _REFERENCE_LINE_COLOR}
    return {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": y,
        "y1": y,
        "line": {"dash": "dash", "width": 1, "color": _REFERENCE_LINE_COLOR},
        "label": {"text": text, "textposition": "end", "xanchor": "right", "font": font},
    }


def make_trace(name: str, x: ArrayLike, y: ArrayLike, color: str, **attributes: object) -> Trace:
    """Return a scatter trace, which is a line unless `attributes` sets another `mode`."""
    return {
        "name": escape_label(name),
        "meta": name,
        "mode": "lines",
        "line": {"color": color},
        "x": np.asarray(x).tolist(),
        "y": np.asarray(y).tolist(),
        **attributes,
    }


def make_error_bars(half_widths: Sequence[float], color: str) -> dict[str, Any]:
    return {"type": "data", "array": list(half_widths), "color": color, "thickness": 1, "width": 3}


def downsample_metric(
    metrics_log: MetricsLog, metric: str
) -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]:
    """Return the steps and values of `metric`, averaged over consecutive records."""
    points = np.array([(record["steps"], record[metric]) for record in metrics_log if record.get(metric) is not None])
    if not len(points):
        return np.zeros(0), np.zeros(0)
    bins = np.array_split(points, min(len(points), _MAX_CURVE_POINTS))
    steps, values = np.array([bin_points.mean(0) for bin_points in bins]).T
    return steps, values
