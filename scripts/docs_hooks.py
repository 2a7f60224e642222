"""MkDocs hooks. The pages are complete Markdown, so these only adapt them to the site."""

import re
from html import unescape
from typing import Any

from latex2mathml.converter import convert


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Remove the markers of expand_docs.py, which Python-Markdown would render as paragraphs inside lists."""
    return re.sub(r"(?m)^ *<!-- .+ -->$", "", markdown)


def on_page_content(html: str, **_: Any) -> str:
    """Convert equations to MathML, which browsers render without a script."""

    def convert_equation(match: re.Match[str]) -> str:
        equation = convert(unescape(match[2]), display="block" if match[1] == "div" else "inline")
        return f'<{match[1]} class="math">{equation}</{match[1]}>'

    return re.sub(r'(?s)<(div|span) class="arithmatex">\\[\[(](.*?)\\[\])]</\1>', convert_equation, html)
