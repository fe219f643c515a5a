"""A matrix's results as a Markdown table, an HTML page and JUnit XML."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from mmrewrite.matrix.results import Result, write_results

_JUNIT_TAGS = {"refused": "failure", "crashed": "error", "timeout": "error", "skipped": "skipped"}
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_reports(
    results: Sequence[Result], worse: Mapping[str, str], folder: Path
) -> dict[str, Any]:
    """Write all four files, and return what results.json holds."""
    for name, text in (
        ("matrix.md", _markdown(grid(results))),
        ("matrix.html", _page(results, worse)),
        ("junit.xml", _junit(results, worse)),
    ):
        (folder / name).write_text(_NOT_IN_XML.sub("?", text), encoding="utf-8")
    return write_results(results, folder, worse)


def _by_model(results: Sequence[Result]) -> tuple[list[str], dict[str, dict[str, Result]]]:
    rows: dict[str, dict[str, Result]] = {}
    for result in results:
        rows.setdefault(result.model, {})[f"{result.backend} {result.precision}"] = result
    return list(dict.fromkeys(column for row in rows.values() for column in row)), rows


def grid(results: Sequence[Result]) -> list[dict[str, str]]:
    """Return the statuses as a table: a row a model, and a column a backend and precision."""
    columns, rows = _by_model(results)
    return [
        {"model": model, **{name: row[name].status if name in row else "" for name in columns}}
        for model, row in rows.items()
    ]


def _markdown(rows: Sequence[Mapping[str, str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        escaped = (re.sub(r"([\\|<>*`\[\]&])", r"\\\1", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    head = list(rows[0]) if rows else ["model"]
    return line(head) + line("---" for _ in head) + "".join(line(row.values()) for row in rows)


def _page(results: Sequence[Result], worse: Mapping[str, str]) -> str:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("matrix.html")
    columns, rows = _by_model(results)
    counts = Counter(result.status for result in results)
    return template.render(results=results, columns=columns, rows=rows, counts=counts, worse=worse)


def _junit(results: Sequence[Result], worse: Mapping[str, str]) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="mmrewrite matrix")
    tags = []
    for result in results:
        name, seconds = f"{result.backend} {result.precision}", str(result.seconds)
        case = ElementTree.SubElement(
            suite, "testcase", classname=result.model, name=name, time=seconds
        )
        tag, message = _JUNIT_TAGS.get(result.status), result.message
        if result.name in worse:
            tag = "error" if tag == "error" else "failure"
            message = f"Regression: it was {worse[result.name]}. {message}"
        if tag:
            problem = ElementTree.SubElement(case, tag, type=result.status, message=message)
            problem.text = f"{message}\n\n{result.command}"
        tags.append(tag)
    suite.set("tests", str(len(results)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(tags.count(tag)))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
