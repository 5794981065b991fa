"""Keep a run's tables under results/, and write them into the docs.

    python -m benchmarks.results [NAME TABLES.JSON]

A page asks for tables with `<!-- results NAME: KEY KEY -->`, up to `<!-- end -->`.
"""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from advsieve.files import write_atomically
from advsieve.report.tables import Cell, Table, Value, print_tables, text_of

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"(<!-- results (\S+): ([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)
# Where things lay on one machine says nothing about the result.
_PLACES = {
    r"(data_dir=|--data-dir )\S+": r"\1DATA",
    r"(guard=|--guard )\S+": r"\1GUARD",
    r"--photos( [^-\s]\S*)+": "--photos PHOTOS...",
    r"--others \S+": "--others OTHERS",
    r"(uploads \w+|serving) \S+": r"\1 PHOTOS",
    r" (--output \S+|logger=\w+|trainer\.progress=\w+)": "",
}


def write_tables(module: str, tables: list[Table], path: Path) -> None:
    print_tables(tables)
    command = shlex.join(["python", "-m", f"benchmarks.{module}", *sys.argv[1:]])
    result = {"command": command, "notes": [], "tables": [each.plain() for each in tables]}
    write_atomically(path, json.dumps(result))


def keep(name: str, path: Path) -> None:
    result = json.loads(path.read_text(encoding="utf-8"))
    for pattern, placeholder in _PLACES.items():
        result["command"] = re.sub(pattern, placeholder, result["command"])
    tables = ",\n".join(json.dumps(_numbers_only(each), ensure_ascii=False) for each in result.pop("tables"))
    head = json.dumps(result, ensure_ascii=False).removesuffix("}")
    (ROOT / "results" / f"{name}.json").write_text(f'{head}, "tables": [\n{tables}\n]}}\n', encoding="utf-8")


def _numbers_only(table: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in table.items() if key != "rows"}


def _cell(stored: Any) -> Cell:
    return (
        Value(**stored)
        if isinstance(stored, dict)
        else [*map(_cell, stored)]
        if isinstance(stored, list)
        else stored
    )


def markdown(columns: list[str], rows: list[list[Any]]) -> str:
    def text(stored: Any) -> str:
        value, _, detail = text_of(_cell(stored)).partition("\n")
        return f"{value} ({detail})" if detail else value

    return "\n".join(
        f"| {' | '.join(map(text, line))} |" for line in (columns, ["---"] * len(columns), *rows)
    )


def filled(page: str) -> str:
    def block(match: re.Match[str]) -> str:
        result = json.loads((ROOT / "results" / f"{match[2]}.json").read_text(encoding="utf-8"))
        tables = {each["key"]: each for each in result["tables"]}
        shown = (
            f"*{each['title']}*\n\n{markdown(each['columns'], each['values'])}"
            for each in map(tables.__getitem__, match[3].split())
        )
        return match[1] + "\n\n".join([f"`{result['command']}`", *shown]) + "\n" + match[4]

    return _BLOCK.sub(block, page)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        keep(sys.argv[1], Path(sys.argv[2]))
    else:
        for page in (ROOT / "docs").rglob("*.md"):
            page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
