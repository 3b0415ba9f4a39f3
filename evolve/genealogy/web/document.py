"""Assembles the HTML document. A campaign's text never becomes part of its markup."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path
from string import Template

_HERE = Path(__file__).parent
_LIBRARIES = ("d3", "plot", "diff", "prism")
_SCRIPTS = (
    "basics",
    "source",
    "hero",
    "story",
    "tree_layout",
    "tree_marks",
    "tree",
    "charts",
    "progress",
    "roofline",
    "tables",
    "code",
    "detail",
    "main",
)


def document(blocks: Mapping[str, str]) -> str:
    """Return the page with these base64 data blocks, by id. With none, it fetches data from its server."""
    libraries = "\n".join(_read(f"vendor/{name}.min.js") for name in _LIBRARIES)
    libraries = f"/*\n{_read('vendor/LICENSES')}*/\nwindow.Prism = {{manual: true}};\n{libraries}"
    app = "\n".join(_read(f"page/{name}.js") for name in _SCRIPTS)
    server = "none" if blocks else "self"
    policy = (
        f"default-src 'none'; script-src {_hash(libraries)} {_hash(app)}; style-src 'unsafe-inline'; "
        f"img-src data:; connect-src '{server}'; base-uri 'none'; form-action 'none'"
    )
    data = "\n".join(f'<script type="text/plain" id="{id}">{text}</script>' for id, text in blocks.items())
    return Template(_read("page/page.html")).substitute(
        policy=policy, style=_read("page/style.css"), data=data, libraries=libraries, app=app
    )


def _read(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
