"""The viewer's one HTML document. It holds no user text: that arrives as JSON and is inserted as text nodes."""

import base64
import hashlib
from importlib.resources import files
from typing import NamedTuple

_SCRIPT_NAMES = ("dom.js", "connection.js", "panels.js", "human_controls.js", "editor.js", "main.js")


class Page(NamedTuple):
    html: str
    content_security_policy: str


def build_page() -> Page:
    """Inline the style sheet and the scripts, so that one URL with the token loads everything."""
    style = _read_asset("viewer.css")
    script = "\n".join(map(_read_asset, _SCRIPT_NAMES))
    html = _read_asset("viewer.html").replace("/* style */", style).replace("/* script */", script)
    directives = [
        "default-src 'none'",
        f"script-src {_format_hash_source(script)}",
        f"style-src {_format_hash_source(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",
    ]
    return Page(html, "; ".join(directives))


def _read_asset(name: str) -> str:
    return (files("manyways.viewer") / "assets" / name).read_text(encoding="utf-8")


def _format_hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
