"""Reading just enough of a MySQL statement to tell its kind, and which part of it only reads."""

import re

_COMMENT = r"/\*(?:[^*]|\*(?!/))*+(?:\*/)?|(?:--(?!\S)|#)[^\n]*"
_QUOTED = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|`[^`]*`?"""
_FLAGS = re.IGNORECASE | re.DOTALL

_TOKEN = re.compile(rf"{_QUOTED}|{_COMMENT}|(?P<word>[\w.@$]+)|[()]", _FLAGS)
# A BEGIN that opens a block of statements takes its next word along, and so is not "begin".
_VERB = re.compile(
    rf"(?:[\s(]|{_COMMENT}|set\s+statement\b.*?\bfor\b)*(begin\s++(?!work\b)\w+|\w*)", _FLAGS
)
_SEARCH = re.compile(r"(?:explain\s+)?(update|delete)\b(?:\s+(?:low_priority|ignore)\b)*", _FLAGS)
_LOCK = r"for\s+update\b(?:\s+of\s+[\w`.]+)?(?:\s+(?:nowait|skip\s+locked|wait\s+[\d.]+))?"
_NEXT_VALUE = r"nextval\s*\(|next\s+value\s+for\b"

#: Says whether a query may open a table for writing by itself, though it leaves nothing to commit.
takes_locks = re.compile(rf"{_LOCK}|{_NEXT_VALUE}", _FLAGS).search


def verb_of(sql: str) -> str:
    """Return a statement's first word, in lower case."""
    return _match_verb(sql)[1].lower()


def as_a_read(sql: str) -> str:
    """Take out a statement's own writing and locking, and keep all that it reads or calls.

    What this does not understand still writes, or is no longer SQL.
    """
    if search := _SEARCH.match(sql, _match_verb(sql).start(1)):
        sql = sql[search.start() :]
        words, start = _outer_words(sql), len(search[0])
        if search[1].lower() == "update" and "set" in words:
            sql = f"SELECT 1 FROM {sql[start : words['set']]} {sql[words.get('where', len(sql)) :]}"
        elif "from" in words and "ignore" not in words:  # a row that is ignored has run triggers
            using = "using" in words and words["using"] < words.get("join", len(sql))
            start = words["using"] + len("using") if using else words["from"] + len("from")
            sql = f"SELECT 1 FROM {sql[start : words.get('returning')]}"
    sql = re.sub(_LOCK, "", sql, flags=_FLAGS)
    sql = re.sub(r"\bnextval\b", "lastval", sql, flags=_FLAGS)
    return re.sub(r"\bnext(?=\s+value\s+for\b)", "previous", sql, flags=_FLAGS)


def _match_verb(sql: str) -> re.Match[str]:
    found = _VERB.match(sql)
    assert found is not None
    return found


def _outer_words(sql: str) -> dict[str, int]:
    """Say where each word first stands outside of quotes, comments and parentheses."""
    words: dict[str, int] = {}
    depth = 0
    for token in _TOKEN.finditer(sql):
        depth += (token[0] == "(") - (token[0] == ")")
        if token["word"] and not depth:
            words.setdefault(token[0].lower(), token.start())
    return words
