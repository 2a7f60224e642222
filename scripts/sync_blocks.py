"""Copy each shared block from its source script over its copies: `python scripts/sync_blocks.py`.

A section of a script runs from a `# --- Title` line to the next one. It is a shared block
if its title ends in `(shared from FILE)`.
"""

import re
from pathlib import Path

SCRIPTS = Path(__file__).parent.parent / "cleanrl"
BLOCK = re.compile(r"^ *# --- (?P<title>.+ \(shared from (?P<source>\S+)\))\n(?:(?! *# ---).*\n)*", re.M)


def synchronize_blocks(script: Path) -> str:
    """The script's text, with every shared block as its source has it."""

    def read_original(copy: re.Match[str]) -> str:
        for block in BLOCK.finditer(script.with_name(copy["source"]).read_text(encoding="utf-8")):
            if block["title"] == copy["title"]:
                return block[0]
        raise SystemExit(f"{script.name} has the block '{copy['title']}', but {copy['source']} does not")

    return BLOCK.sub(read_original, script.read_text(encoding="utf-8"))


def find_drifted_scripts(directory: Path = SCRIPTS) -> list[Path]:
    return [
        script
        for script in sorted(directory.glob("*.py"))
        if synchronize_blocks(script) != script.read_text(encoding="utf-8")
    ]


if __name__ == "__main__":
    for script in find_drifted_scripts():
        script.write_text(synchronize_blocks(script), encoding="utf-8")
        print("rewrote", script.name)
