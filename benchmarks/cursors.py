"""Infill at seeded cursors in the installed copy of Python's standard library.

Usage: .venv/bin/python -m benchmarks.cursors [COUNT [held-in] [SERVER FLAGS...]]
A middle is the rest of a line, or that and the next line. Settings are chosen on the `held-in` half
of the modules, and figures are reported on the other half.
"""

import random
import sys
import sysconfig
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from denoised.cli.tables import table
from harness.server import Server

_LINES_BEFORE = 16
_LINES_AFTER = 6
_LIMIT = 48
_KINDS = "In a word", "After a space", "After punctuation", "Two lines"


@dataclass(frozen=True, kw_only=True)
class Cursor:
    kind: str
    prefix: str
    middle: str
    suffix: str


def modules(*, held_in: bool) -> list[list[str]]:
    """Returns the lines of half of the library's longer modules."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    chosen = [path for path in paths if zlib.crc32(path.name.encode()) % 2 == held_in]
    texts = [path.read_text(encoding="utf-8").splitlines(keepends=True) for path in chosen]
    return [lines for lines in texts if len(lines) > 200]


def is_code(line: str) -> bool:
    return any(sign in line for sign in "=(") and "#" not in line and 20 < len(line) < 80


def _kind(line: str, column: int) -> str:
    if line[column - 1] == " ":
        return "After a space"
    return "In a word" if line[column - 1].isalnum() else "After punctuation"


def _cursors(count: int, *, held_in: bool) -> Iterator[Cursor]:
    rng = random.Random(0)
    files = modules(held_in=held_in)
    for index in range(count):
        kind = _KINDS[index % len(_KINDS)]
        height = 2 if kind == "Two lines" else 1
        while True:
            lines = rng.choice(files)
            row = rng.randrange(_LINES_BEFORE, len(lines) - _LINES_AFTER - height)
            line = lines[row]
            if not all(map(is_code, lines[row : row + height])):
                continue
            column = rng.randrange(len(line) - len(line.lstrip()), len(line) - 1)
            if column and kind in (_kind(line, column), "Two lines"):
                break
        yield Cursor(
            kind=kind,
            prefix="".join(lines[row - _LINES_BEFORE : row]) + line[:column],
            middle="".join(lines[row : row + height])[column:-1],
            suffix="\n" + "".join(lines[row + height : row + height + _LINES_AFTER]),
        )


def main(count: str = "240", *rest: str) -> None:
    flags = [word for word in rest if word != "held-in"]
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), *flags) as server:
        for cursor in _cursors(int(count), held_in="held-in" in rest):
            body = {"input_prefix": cursor.prefix, "input_suffix": cursor.suffix}
            body |= {"n_predict": _LIMIT, "temperature": 0}
            reply = server.http.post("/infill", json=body).raise_for_status().json()
            for kind in cursor.kind, "All":
                totals[kind].update(
                    cursors=1,
                    exact=reply["content"] == cursor.middle,
                    first=reply["content"].split("\n")[0] == cursor.middle.split("\n")[0],
                    steps=reply["usage"]["steps"],
                )
    rows = []
    for kind in [*_KINDS, "All"]:
        total = totals[kind]
        steps = f"{total['steps'] / total['cursors']:.1f}"
        rows.append([kind, total["cursors"], total["exact"], total["first"], steps])
    print(table(["Cursor", "Cursors", "Exact", "First line exact", "Steps"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
