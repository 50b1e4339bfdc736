import numpy as np
import pytest

from manyways.core.errors import InputError
from manyways.envs.racing import Racing, centerline
from manyways.envs.racing.track_file import read_track
from manyways.envs.racing.tracks import Tracks

HEADER = "# x_m,y_m,w_tr_right_m,w_tr_left_m"
ANGLES = np.linspace(0, 2 * np.pi, 60, endpoint=False)


def format_rows(x, y):
    return [f"{a:.4f},{b:.4f},4.5,6.5" for a, b in zip(x, y, strict=True)]


RING = format_rows(80 * np.cos(ANGLES), 80 * np.sin(ANGLES))


@pytest.fixture
def read_lines(tmp_path):
    def read_lines(lines, scale=1.0):
        (tmp_path / "track.csv").write_bytes("\n".join(lines).encode())
        return read_track(str(tmp_path / "track.csv"), scale)

    return read_lines


def test_circular_track_has_the_expected_length_curvature_and_widths(read_lines):
    tracks = Tracks([centerline.generate_centerline(0), read_lines([HEADER, *RING])])
    assert tracks.lengths[1] == pytest.approx(2 * np.pi * 80, rel=0.001)
    position = tracks.project_point(1, np.float32(0), np.float32(75), np.float32(124))
    assert (position.arc_length, position.offset) == pytest.approx((np.pi * 40, 5), abs=0.1)
    assert (position.left_width, position.right_width, position.off_track_distance) == pytest.approx(
        (6.5, 4.5, -1.5), abs=0.1
    )
    assert (80 * position.curvature, position.cos, position.sin) == pytest.approx((1, -1, 0), abs=0.02)


CSV_FORMATS = {
    "plain header": ["x_m,y_m,w_tr_right_m,w_tr_left_m", *RING],
    "no header": RING,
    "windows": [f"{line}\r" for line in ["\ufeff" + HEADER, *RING, ""]],
    "spaces and capitals": [line.replace(",", ", ").upper() for line in [HEADER, *RING]],
    "decimal commas": [line.replace(",", ";").replace(".", ",") for line in [HEADER, *RING]],
    "tabs": [line.replace(",", "\t") for line in [HEADER, *RING]],
    "title, blanks, comments": ["Nürburgring,,,", "", HEADER, *RING[:9], ",,,", "# hairpin", *RING[9:]],
    "more columns, reordered": [",".join(["z", *line.split(",")[::-1]]) for line in [HEADER[2:], *RING]],
    "repeated points": [HEADER, *RING[:5], *RING[4:], RING[0]],
    "map coordinates": [HEADER, *format_rows(5e5 + 80 * np.cos(ANGLES), 54e5 + 80 * np.sin(ANGLES))],
}


@pytest.mark.parametrize("file_format", CSV_FORMATS)
def test_common_csv_formats_give_the_same_centerline(read_lines, file_format):
    np.testing.assert_allclose(read_lines(CSV_FORMATS[file_format]), read_lines([HEADER, *RING]), atol=1e-4)


def replace_row_12(text):
    return [HEADER, *RING[:10], text, *RING[11:]]


INVALID_FILES = {
    "open: row 51 is .* from row 2,": [HEADER, *RING[:50]],
    "row 1 lacks the column w_tr_left_m": [line.rsplit(",", 1)[0] for line in [HEADER, *RING]],
    "row 12, w_tr_left_m is missing": replace_row_12("40,69,4.5"),
    "row 12, w_tr_right_m is 0": replace_row_12("40,69,0,6"),
    "row 12, w_tr_left_m is -6": replace_row_12("40,69,4,-6"),
    "row 12, y_m is 'nan'": replace_row_12("40,nan,4,6"),
    "row 12, x_m is '40,1'": replace_row_12('"40,1",69,4,6'),
    "row 12, x_m is '#REF!'": replace_row_12("#REF!,69,4,6"),
    "row 12 has more cells": replace_row_12("40,1,69,4,6"),
    "doubles back at row 12": replace_row_12("4000,69,4,6"),
    "wide at row 12.*track_scale": replace_row_12("40,69,1.1,1.1"),
    "0 distinct points": [HEADER],
    "no header": ["lat,lon", "48.1,11.5"],
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_errors_name_the_file_and_row(read_lines, message):
    with pytest.raises(InputError, match=f"track.csv: .*{message}"):
        read_lines(INVALID_FILES[message])


def test_a_scale_model_requires_track_scale(read_lines):
    model = [HEADER, *(",".join(str(float(cell) / 10) for cell in row.split(",")) for row in RING)]
    with pytest.raises(InputError, match="track_scale"):
        read_lines(model)
    np.testing.assert_allclose(read_lines(model, scale=10), read_lines([HEADER, *RING]), atol=1e-4)


def test_a_straight_given_by_its_ends_stays_straight(read_lines):
    half = np.linspace(-np.pi / 2, np.pi / 2, 13)
    end = 150 + 30 * np.exp(1j * half)
    oval = np.concatenate([end, -end])
    line = read_lines([HEADER, *format_rows(oval.real, oval.imag)])
    assert abs(line[:, 1]).max() < 30.2


def test_repeating_the_first_point_closes_a_loop_with_a_straight(read_lines):
    line = read_lines([HEADER, *RING[15:], RING[0], RING[15]])
    assert centerline.compute_segment_lengths(line).sum() == pytest.approx(80 * (1.5 * np.pi + 2**0.5), rel=0.005)


def test_preview_is_invariant_to_translation_and_rotation():
    line = centerline.generate_centerline(2)
    turned = np.column_stack([-line[:, 1] + 500, line[:, 0], line[:, 2:]])
    tracks = Tracks([line, np.roll(turned, 100, axis=0)])
    row_spacing = tracks.lengths[0] / len(line)
    arc_length = row_spacing * np.arange(0, len(line), 7)
    previews = tracks.get_preview(0, arc_length)
    np.testing.assert_allclose(previews, tracks.get_preview(1, arc_length + 100 * row_spacing), atol=1e-4)
    assert np.ptp(previews[:, :16], axis=0).min() > 0.3


@pytest.mark.parametrize("track", [-1, 1.5, True, [], [[0]]])
def test_invalid_track_error_lists_the_accepted_values(track):
    with pytest.raises(InputError, match="generated track's number"):
        Racing.parse({"track": track})


def test_a_missing_file_is_reported_before_any_step(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read the track .*nowhere\.csv"):
        _ = Racing.parse({"track": tmp_path / "nowhere.csv"}).spec
