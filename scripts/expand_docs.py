"""Rewrite the generated parts of the docs in place: `python scripts/expand_docs.py`. With --check, only report them.

A generated part runs from a line `<!-- NAME ARGUMENT... -->`, where NAME is one of GENERATORS, to `<!-- end -->`.
"""

import re
import sys
import textwrap
from collections.abc import Callable

import docs_results
import docs_source
import tyro
from docs_source import ROOT

GENERATORS: dict[str, Callable[..., str]] = {
    "code": docs_source.format_definitions,
    "lines": docs_source.format_loop_lines,
    "flags": docs_source.format_flags,
    "preset": docs_source.format_preset,
    "results": docs_results.read_result_file,
    "figures": docs_results.format_figures,
    "returns": docs_results.format_returns,
    "beside_published": docs_results.format_returns_beside_published,
}
GENERATED_PART = re.compile(r"(?ms)^(?P<indent> *)<!-- (?P<call>[^\n]+) -->\n.*?^ *<!-- end -->$")


def expand_page(text: str) -> str:
    def expand_part(match: re.Match[str]) -> str:
        name, *arguments = match["call"].split()
        part = f"<!-- {match['call']} -->\n\n{GENERATORS[name](*arguments)}\n\n<!-- end -->"
        return textwrap.indent(part, match["indent"])

    return GENERATED_PART.sub(expand_part, text)


def find_missing_names(text: str) -> list[str]:
    """The tests that a page cites, and the functions in its pseudocode's comments, that do not exist."""
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("cleanrl/**/*.py"))
    pseudocode = "".join(re.findall(r"(?s)```text\n(.*?)```", text))
    names = [name for comment in re.findall(r"# (.+)", pseudocode) for name in comment.split(", ")]
    missing = [name for name in names if not re.search(rf"(def|class) {name.rpartition('.')[2]}\b", source)]
    for file_name, name in re.findall(r"`(test_\w+\.py)::(\w+)`", text):
        path = ROOT / "tests" / file_name
        if not path.exists() or f"def {name}(" not in path.read_text(encoding="utf-8"):
            missing.append(f"{file_name}::{name}")
    return missing


def main(check: bool = False) -> None:
    stale_paths = docs_results.update_charts(should_write=not check)
    errors = []
    for page in sorted(ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        errors += [f"{page.name} refers to {name}, which does not exist" for name in find_missing_names(text)]
        expanded = expand_page(text)
        if expanded != text:
            stale_paths.append(page)
            if not check:
                page.write_text(expanded, encoding="utf-8")
    if check:
        errors += [f"{path.name} is stale: run python scripts/expand_docs.py" for path in stale_paths]
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    tyro.cli(main)
