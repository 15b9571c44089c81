"""The ``Link`` header (RFC 8288)."""

import re

_QUOTED = r'"((?:[^"\\]|\\.)*)"?'
_PARAMETER = rf";\s*([^\s=;,]+)\s*(?:=\s*(?:{_QUOTED}|([^\s;,]*)))?"
_find_parts = re.compile(rf"<([^<>]*)>|{_PARAMETER}").finditer
_unescape = re.compile(r"\\(.)").sub


def parse_links(header: str) -> dict[str, dict[str, str]]:
    """Return each link under each of its relations, or under its URL if it has none."""
    links: list[dict[str, str]] = []
    for match in _find_parts(header):
        url, name, quoted, bare = match.groups()
        if url is not None:
            links.append({"url": url.strip()})
        elif links:
            value = (bare or "").strip("'") if quoted is None else _unescape(r"\1", quoted)
            links[-1].setdefault(name.lower(), value)
    return {key: link for link in links for key in link.get("rel", "").split() or [link["url"]]}
