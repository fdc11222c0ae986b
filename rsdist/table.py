"""A table with a sentence below it, as text and as HTML."""

import html
from collections.abc import Mapping, Sequence

Columns = Mapping[str, str]
"""Each heading, and the side that its column keeps to: "left" or "right"."""

_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"]


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"


def as_text(columns: Columns, rows: Sequence[Sequence[str]], summary: str) -> str:
    if not rows:
        return summary
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    pads = [str.ljust if side == "left" else str.rjust for side in columns.values()]
    lines = (
        "  ".join(pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True))
        for row in [list(columns), ["-" * width for width in widths], *rows]
    )
    return "\n".join([*map(str.rstrip, lines), summary]).rstrip()


def as_paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def as_html(columns: Columns, rows: Sequence[Sequence[str]], summary: str) -> str:
    def html_row(tag: str, cells: Sequence[str]) -> str:
        parts = (
            f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
            for cell, side in zip(cells, columns.values(), strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    paragraph = as_paragraph(summary)
    if not rows:
        return paragraph
    head, body = html_row("th", list(columns)), "".join(html_row("td", row) for row in rows)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{paragraph}"
