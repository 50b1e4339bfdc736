import re

import pytest
from synthetic_reports import MEMBER_LATENTS, MEMBER_NAMES, METRICS_LOG, make_family, make_report_data

from manyways.evaluation.verdict import build_verdict
from manyways.reports.cross_play_table import tabulate_cross_play
from manyways.reports.family_page import render_family_page


@pytest.fixture
def family():
    """The table has the first two members, in the other order."""
    family = make_family()
    family.summary["cross_play"] = {
        "latents": MEMBER_LATENTS[[1, 0]].tolist(),
        "games": 64,
        "scores": [[None, 0.3], [0.7, None]],
        "win_rates": [0.8, 0.95],
        "ratings": [350.2, 1200.0],
    }
    return family


def test_the_table_follows_a_renamed_member(family):
    family.rename("anchor", "champion")
    rows = {
        row.name: [*(cell.text for cell in row.cells), row.win_rate, row.rating] for row in tabulate_cross_play(family)
    }
    assert rows == {"champion": ["-", "70%", "95%", "1,200"], MEMBER_NAMES[1]: ["30%", "-", "80%", "350"]}


def test_the_verdict_states_the_win_rates_and_ratings(family):
    statements = " ".join(build_verdict(family).statements)
    assert "win 80% to 95% of their games against a random policy. Their Elo rating is 350 to 1,200" in statements


def test_the_page_has_the_table_with_names_as_text_and_the_rating_curve(family):
    metrics_log = [row | {"win_rate": 0.5, "rating": 100} for row in METRICS_LOG]
    html = render_family_page(family, make_report_data(family), metrics_log)
    section = re.search(r'<section id="cross-play">.*?</section>', html, re.DOTALL)[0]
    assert re.findall(r">([\d,%-]+)</td>", section) == ["-", "70%", "95%", "1,200", "30%", "-", "80%", "350"]
    assert "<img" not in section
    assert 'id="self-play-rating"' in html
