"""Tables as plain lines, for those that may have thousands of rows. rich takes a millisecond to lay out each."""

from collections.abc import Sequence


def in_columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """A line for each row. `alignments` has a "<" or a ">" for each column."""
    widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    form = "".join(f"  {{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True))
    return [form.format(*row).rstrip() for row in rows]
