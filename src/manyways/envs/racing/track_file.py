"""Reads a centerline from a CSV file. Row numbers start at 1, as in an editor or a spreadsheet."""

import csv
import math
import re
from pathlib import Path

import numpy as np
from jaxtyping import Int

from manyways.core.errors import InputError
from manyways.envs.racing import physics
from manyways.envs.racing.centerline import Centerline, compute_segment_lengths, resample_centerline

COLUMNS = ("x_m", "y_m", "w_tr_right_m", "w_tr_left_m")
MIN_LAP_LENGTH = 100.0
MAX_LAP_LENGTH = 100_000.0
MIN_POINTS = 8
MAX_CLOSING_GAP_RATIO = 2.5  # of the gap between the last and first points to the longest other segment
MIN_TURN_COSINE = -0.5  # a turn of more than 120 degrees at one point is a reversal
MIN_WIDTH = 1.5 * physics.WIDTH
# A row that starts with a spreadsheet's error, such as #REF!, is an invalid point, not a comment.
COMMENT_PATTERN = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")

Row = tuple[int, list[str]]  # row number, cells


def read_track(path: str, scale: float = 1.0) -> Centerline:
    """Return the resampled centerline of the file at `path`, with its values multiplied by `scale`."""
    try:
        # Only titles and comments can hold text that is not ASCII.
        text = Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(
            f"Cannot read the track {path!r}: {error.strerror}. "
            "Set `track` to a CSV file or a generated track's number."
        ) from None
    try:
        rows, points = _parse_points(text.split("\n"))
        return resample_centerline(_validate_loop(rows, points * scale))
    except (InputError, csv.Error) as error:
        raise InputError(f"Track {path}: {error}") from None


def _parse_points(lines: list[str]) -> tuple[Int[np.ndarray, " points"], Centerline]:
    header, delimiter, data_rows = _parse_table(lines)
    column_indices = [header.index(name) for name in COLUMNS]
    points = []
    for row_number, cells in data_rows:
        if any(cells[len(header) :]):
            raise InputError(f"row {row_number} has more cells than there are columns. Check for a decimal comma.")
        cells += [""] * (len(header) - len(cells))
        points.append(
            [
                _parse_number(cells[column_index], header[column_index], row_number, delimiter)
                for column_index in column_indices
            ]
        )
    return np.array([row_number for row_number, _ in data_rows]), np.array(points).reshape(-1, 4)


def _parse_table(lines: list[str]) -> tuple[list[str], str, list[Row]]:
    """Return the column names, the delimiter and the data rows. Lines above the header are skipped."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [_normalize_column_name(cell) for cell in _split_cells(line, delimiter)]
            if len(set(header) & set(COLUMNS)) < 2:
                continue
            for name in COLUMNS:
                if header.count(name) != 1:
                    problem = "repeats" if name in header else "lacks"
                    raise InputError(
                        f"row {index + 1} {problem} the column {name}. Expected the columns {', '.join(COLUMNS)}."
                    )
            return header, delimiter, _parse_data_rows(lines, index + 1, delimiter)
    rows = _parse_data_rows(lines, 0, ",")
    if rows and len(rows[0][1]) == 4 and all(re.fullmatch(r"[-+.\deE]+", cell) for cell in rows[0][1]):
        return list(COLUMNS), ",", rows
    raise InputError(f"found no header. Save it as UTF-8 CSV, with {','.join(COLUMNS)} in row 1.")


def _parse_data_rows(lines: list[str], first: int, delimiter: str) -> list[Row]:
    rows = [(row_number, _split_cells(line, delimiter)) for row_number, line in enumerate(lines[first:], first + 1)]
    return [(row_number, cells) for row_number, cells in rows if any(cells) and not COMMENT_PATTERN.match(cells[0])]


def _split_cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _normalize_column_name(cell: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", cell.lower()))


def _parse_number(cell: str, column: str, row: int, delimiter: str) -> float:
    text = cell.replace("\N{MINUS SIGN}", "-")
    try:
        # Where commas separate cells, a quoted "1,234" could mean either of two numbers.
        value = float(text if delimiter == "," else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        actual = f"{cell!r:.40}" if cell else "missing"
        raise InputError(f"in row {row}, {column} is {actual}. Expected a finite number of meters, such as 1234.5.")
    if column.startswith("w_") and value <= 0:
        raise InputError(f"in row {row}, {column} is {cell}. Expected a positive width, measured from the centerline.")
    return value


def _validate_loop(rows: Int[np.ndarray, " points"], points: Centerline) -> Centerline:
    """Return `points` without duplicates. Raise InputError if they do not form a drivable closed loop."""
    distinct = compute_segment_lengths(points) > 1e-6  # many files end by repeating the first point
    is_explicitly_closed = not distinct[-1:].all()
    rows = rows[distinct]
    points = points[distinct]
    if len(points) < MIN_POINTS:
        raise InputError(f"it has {len(points)} distinct points, and a loop needs at least {MIN_POINTS}.")
    lengths = compute_segment_lengths(points)
    if not is_explicitly_closed and lengths[-1] > MAX_CLOSING_GAP_RATIO * lengths[:-1].max():
        raise InputError(
            f"the loop is open: row {rows[-1]} is {lengths[-1]:.1f} m from row {rows[0]}, while other points are "
            f"at most {lengths[:-1].max():.1f} m apart. Add the missing points, or repeat the first point at "
            "the end to join them."
        )
    directions = np.roll(points[:, :2], -1, axis=0) - points[:, :2]
    cosines = (directions * np.roll(directions, 1, axis=0)).sum(axis=1) / (lengths * np.roll(lengths, 1))
    if cosines.min() < MIN_TURN_COSINE:
        raise InputError(
            f"the line doubles back at row {rows[cosines.argmin()]}. Rows must go once around a closed loop, "
            "in driving order."
        )
    scale_hint = "If the file is a scale model or is not in meters, set track_scale."
    if not MIN_LAP_LENGTH <= lengths.sum() <= MAX_LAP_LENGTH:
        raise InputError(
            f"a lap is {lengths.sum():.0f} m, outside {MIN_LAP_LENGTH:.0f} to {MAX_LAP_LENGTH:.0f} m. {scale_hint}"
        )
    widths = points[:, 2:].sum(axis=1)
    if widths.min() < MIN_WIDTH:
        row = rows[widths.argmin()]
        raise InputError(f"it is {widths.min():.2f} m wide at row {row}, for a car of {physics.WIDTH} m. {scale_hint}")
    return points
