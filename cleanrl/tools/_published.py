"""A CSV file of published returns: a row per script, a column per env, and cells such as `9583 ± 126`."""

import csv
from pathlib import Path

from cleanrl.runtime.errors import translate_errors


def read_published_returns(path: Path) -> dict[str, dict[str, str]]:
    """The cells, by script and env. Blank lines and those that start with # are skipped."""
    with translate_errors(f"cannot read {path} as a table of scripts and envs", OSError, ValueError, csv.Error):
        lines = path.expanduser().read_text(encoding="utf-8-sig").splitlines()
        rows = csv.reader(line for line in lines if line.strip(", \t") and not line.startswith("#"))
        (_, *envs), *rows_by_script = ([cell.strip() for cell in row] for row in rows)
        return {script: dict(zip(envs, cells, strict=True)) for script, *cells in rows_by_script}


def read_published_means(path: Path) -> dict[tuple[str, str], float]:
    """By (script, env), without the empty cells."""
    published = read_published_returns(path)
    with translate_errors(f"a cell of {path} is neither MEAN nor MEAN ± STD", ValueError):
        return {
            (script, env): float(cell.replace("+/-", "±").partition("±")[0])
            for script, cells in published.items()
            for env, cell in cells.items()
            if cell
        }
