"""Self-contained pages. Their data goes in as JSON, and their scripts only ever set it as text."""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path

import jinja2

from .captions import COLOURS
from .text import printable

_WEB = Path(__file__).parent / "web"
_GENERATOR = b'<meta name="generator" content="ulens_fast">'


def page(template: str, scripts: list[str], title: str, data: dict[str, object]) -> str:
    """HTML from a template and scripts in web/, with `data` for the scripts."""
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_WEB), autoescape=True)
    script = "\n".join((_WEB / f"{name}.js").read_text("utf-8") for name in ("chart", *scripts))
    return environment.get_template(f"{template}.html").render(
        title=printable(title),
        # With no "<" in it, nothing in the data can end its element.
        data=json.dumps({**data, "colours": COLOURS}, allow_nan=False).replace("<", r"\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def is_ours(path: Path) -> bool:
    """Whether a file is a page that `page` made."""
    with path.open("rb") as file:
        return _GENERATOR in file.read(512)
