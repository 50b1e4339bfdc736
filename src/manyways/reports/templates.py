"""The Jinja environment shared by all pages."""

import base64
import functools
from importlib.resources import files

import jinja2
from markupsafe import Markup

from manyways.core.formatting import format_number
from manyways.core.palette import get_series_color
from manyways.reports.labels import format_results

GENERATOR_TAG = b'<meta name="generator" content="manyways">'  # identifies a file as a report, which may be overwritten


def encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def render_template(name: str, **variables: object) -> str:
    """Render the template `name` from the assets directory, with HTML escaping."""
    return _get_environment().get_template(name).render(**variables)


def _read_plotly_script() -> Markup:
    return Markup(files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"))


@functools.cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("manyways.reports", "assets")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals |= {"get_series_color": get_series_color, "read_plotly_script": _read_plotly_script}
    environment.filters |= {
        "number": format_number,
        "results": format_results,
        "base64": encode_base64,
        "percent": "{:.0%}".format,
    }
    return environment
