"""Finds the parts of a server's URL that may be an API key."""

import re
from urllib.parse import unquote

_ADDRESS = re.compile(r"\w+://(?:(?P<user>[^/?#]*)@)?[^/?#]*(?P<rest>.*)", re.DOTALL)
_ORDINARY_PATH_PART = re.compile(r"v\d\w{0,6}|[a-z]{1,11}")


def possible_keys(url: str) -> list[str]:
    """Return a URL's user, password, query values, and the parts of its path that are not plain words."""
    if not (address := _ADDRESS.match(url)):
        return []
    path, _, query = address["rest"].replace("#", "?").partition("?")
    parts = [
        *(address["user"] or "").split(":"),
        *(part for part in path.split("/") if not _ORDINARY_PATH_PART.fullmatch(part)),
        *(pair.split("=", 1)[-1] for pair in re.split("[&?]", query)),
    ]
    return [form for part in parts if part for form in (part, unquote(part))]
