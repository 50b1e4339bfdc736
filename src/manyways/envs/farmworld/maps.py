"""Parses text maps into rows of symbols."""

from manyways.core.errors import InputError

MAX_MAP_SIDE = 512
GROUND, FENCE = ".", "#"
UNIT_SYMBOLS = {"agents": "A", "chickens": "C", "towers": "T"}
_SYMBOLS = {GROUND, FENCE, *UNIT_SYMBOLS.values()}


def parse_map(text: str) -> list[str]:
    """Return the rows of the map `text`, ignoring line endings and white space around the map and each row."""
    rows = [line.strip() for line in text.strip().splitlines()]
    if not rows:
        raise InputError("The map is blank. Provide at least one row, or omit `map` for a random layout.")
    max_width = max(map(len, rows))
    if max(len(rows), max_width) > MAX_MAP_SIDE:
        raise InputError(f"The map is {len(rows)} x {max_width}, and the limit is {MAX_MAP_SIDE} x {MAX_MAP_SIDE}.")
    for line_number, row in enumerate(rows, start=1):
        if unknown_symbols := set(row) - _SYMBOLS:
            column = min(map(row.index, unknown_symbols))
            raise InputError(
                f"Line {line_number} of the map has the unknown symbol {row[column]!r} in column {column + 1}. "
                "Use . for ground, # for a fence, A for an agent, C for a chicken and T for a tower."
            )
    # Take the most common width as the expected one, because the first line may be the incorrect one.
    widths = [len(row) for row in rows]
    expected_width = max(filter(None, widths), key=widths.count)
    for line_number, width in enumerate(widths, start=1):
        if width != expected_width:
            raise InputError(
                f"Line {line_number} of the map has {width} cells, but line {widths.index(expected_width) + 1} has "
                f"{expected_width}. Make every line the same length."
            )
    return rows
