"""The report pages, opened in an offline browser. They are built from synthetic data."""

import contextlib
import io
import itertools
import json
import re
import shlex

import numpy as np
import pytest
from PIL import Image, ImageColor
from playwright.sync_api import expect
from synthetic_reports import (
    FEATURE_NAMES,
    MEMBER_NAMES,
    METRICS_LOG,
    RANDOM_RETURN,
    SAMPLED_COUNT,
    add_adapted_member,
    make_family,
    make_report_data,
)

import manyways
from manyways.cli.targeting import parse_targets
from manyways.core.latents import Ball
from manyways.core.palette import SERIES_COLORS
from manyways.evaluation.verdict import build_verdict
from manyways.reports.comparison_page import ComparedRun, render_comparison_page
from manyways.reports.family_page import render_family_page

PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
POINT_COUNT = len(MEMBER_NAMES) + 1 + SAMPLED_COUNT  # with the dropped candidate
TIMEOUT_MS = 30_000
SEED_RETURNS = {"adap": [100, 110, 120], "plain": [190, 200, 210], "duplex": [198.6]}
LONG_RUN_NAME = "<i>runs/a-sweep-of-several-methods/quality=0.9,network.width=128"


@contextlib.contextmanager
def open_page(browser, directory, html, **context_options):
    """Yield the page, then assert that it logged no error and made no network request."""
    path = directory / "report.html"
    path.write_text(html, encoding="utf-8")
    errors = []
    urls = []
    with browser.new_context(offline=True, **context_options) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(path.as_uri())
        yield page
    assert errors == []
    assert [url for url in urls if not url.startswith(("file:", "blob:", "data:"))] == []


@pytest.fixture(scope="module")
def sphere_family(tmp_path_factory):
    """A stored family with unnamed features and an adapted member, in a directory whose name needs quoting."""
    directory = tmp_path_factory.mktemp("sphere") / "it's a run"
    family = make_family(feature_names=["obs[0]", "obs[3]", "obs[118]"])
    add_adapted_member(family)
    family.save(directory / "family.safetensors")
    return manyways.load(directory)


@pytest.fixture(scope="module")
def desktop_page(browser, sphere_family, tmp_path_factory):
    report_data = make_report_data(sphere_family)
    buffer = io.BytesIO()
    Image.new("RGB", (8, 2)).save(buffer, "PNG")
    report_data.overlay_png = buffer.getvalue()
    report_data.overlay_labels = dict(enumerate("ABCDEF", SAMPLED_COUNT))
    html = render_family_page(sphere_family, report_data, METRICS_LOG)
    with open_page(browser, tmp_path_factory.mktemp("desktop"), html) as page:
        yield page


@pytest.fixture(scope="module")
def ball_family(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ball") / "it's a run"
    make_family(Ball(3)).save(directory / "family.safetensors")
    return manyways.load(directory)


@pytest.fixture(scope="module")
def phone_page(browser, ball_family, tmp_path_factory):
    """A ball family on a phone that prefers a dark theme and reduced motion."""
    html = render_family_page(ball_family, make_report_data(ball_family), METRICS_LOG)
    options = PHONE | {"color_scheme": "dark", "reduced_motion": "reduce"}
    with open_page(browser, tmp_path_factory.mktemp("phone"), html, **options) as page:
        yield page


@pytest.fixture(scope="module")
def comparison_page(browser, tmp_path_factory):
    """Two groups with three seeds and one with a single seed, on a phone."""
    runs = []
    for method, returns in SEED_RETURNS.items():
        for seed, mean_return in enumerate(returns):
            family = make_family()
            family.config |= {"method": method, "seed": seed}
            data = make_report_data(family, mean_return, return_std=12).evaluation_data
            runs.append(ComparedRun(f"{LONG_RUN_NAME}/{seed}", family, data, METRICS_LOG))
    with open_page(browser, tmp_path_factory.mktemp("comparison"), render_comparison_page(runs), **PHONE) as page:
        page.locator("summary").tap()
        yield page


def read_column(page, label):
    return page.locator(f".groups td[data-label='{label}']").all_text_contents()


def read_video_property(page, name):
    return page.locator("video").evaluate_all(f"videos => videos.map(video => video.{name})")


def read_luminance(page, selector, css_property):
    color = page.locator(selector).first.evaluate(f"element => getComputedStyle(element).{css_property}")
    return np.mean(ImageColor.getrgb(color))


def select_point(page, index):
    page.locator("#latent-map input").nth(index).evaluate("input => input.click()")


def read_point_boxes(page):
    return page.locator(".latent-point").evaluate_all("points => points.map(p => p.getBoundingClientRect().toJSON())")


def read_selected_index(page):
    return page.locator("#latent-map input").evaluate_all("inputs => inputs.findIndex(input => input.checked)")


def list_overflowing_texts(page, selector):
    return page.locator(selector).evaluate_all(
        """elements => elements
            .filter(e => e.scrollWidth > e.clientWidth + 1 || e.getBoundingClientRect().right > innerWidth)
            .map(e => e.textContent)"""
    )


def test_header_states_the_verdict(desktop_page, sphere_family):
    assert desktop_page.locator("h1").inner_text() == "6 distinct members meet the quality floor of 0.9"
    assert desktop_page.locator(".lead").inner_text() == " ".join(build_verdict(sphere_family).statements)


def test_every_candidate_is_listed_with_its_reason(desktop_page):
    decisions = desktop_page.locator("#candidates td.text").all_text_contents()
    assert decisions == ["Kept: meets the floor"] * 6 + ["Dropped: below the floor"]


def test_return_tile_spans_the_cards(desktop_page):
    assert desktop_page.locator("#return-tile dd").first.inner_text() == "195.0 to 200.0"


def test_return_from_another_environment_is_labeled(desktop_page):
    card = desktop_page.locator("#members article").last
    assert card.locator(".results").count() == 0
    assert card.locator(".note").inner_text().startswith("in cartpole/left: ")


def test_members_have_the_same_results_on_the_map_and_on_their_cards(desktop_page):
    map_results = []
    for index in range(len(MEMBER_NAMES)):
        select_point(desktop_page, index)
        map_results.append(desktop_page.locator("#selected-results").inner_text())
    assert map_results[0] == "quality 1.00 ± 0.01, return 200.0 ± 0.5 on 400 episodes"
    assert map_results == desktop_page.locator("#members .results").all_inner_texts()


def test_quality_chart_plots_the_qualities_of_the_cards(desktop_page):
    qualities = desktop_page.locator("#quality").evaluate("chart => chart.data.slice(1).map(trace => trace.y[0])")
    assert qualities == pytest.approx([(180 - index) / 180 for index in range(6)])


def test_code_of_a_point_stores_a_member_that_appears_once(desktop_page, sphere_family):
    report_data = make_report_data(sphere_family)
    select_point(desktop_page, POINT_COUNT)
    exec(desktop_page.locator("#selected-code").inner_text(), {})
    family = manyways.load(sphere_family.source_path)
    *_, member = family.members.values()
    np.testing.assert_array_equal(member.latent, report_data.latents[SAMPLED_COUNT - 1])
    script_data = re.search('type="application/json">(.*?)</script>', render_family_page(family, report_data, []))[1]
    points = json.loads(script_data)["latentMap"]["points"]
    assert len(points) == desktop_page.locator(".latent-point").count()
    assert [point["badge"]["name"] for point in points if point["badge"]] == list(family.members)


def test_user_text_is_escaped(desktop_page):
    assert desktop_page.locator("#members h3").all_inner_texts() == [*MEMBER_NAMES, "adapted"]
    assert desktop_page.locator("#feature-means thead span:not(.badge)").all_inner_texts() == MEMBER_NAMES
    assert desktop_page.title() == "cartpole: manyways report"
    assert desktop_page.locator("main img:not([alt]), main a").count() == 0


def test_keyboard_reaches_every_point(desktop_page):
    desktop_page.locator("#color-by").focus()
    desktop_page.keyboard.press("Tab")
    codes = set()
    for _ in range(POINT_COUNT + 1):
        desktop_page.keyboard.press("ArrowRight")
        codes.add(desktop_page.evaluate("document.getElementById('selected-code').textContent"))
    assert len(codes) == desktop_page.locator(".latent-point").count() == POINT_COUNT + 1


def test_each_point_has_its_own_clip(desktop_page):
    clip_urls = set()
    for index in range(3):
        select_point(desktop_page, index)
        clip_urls.add(desktop_page.locator("#selected-video").get_attribute("src"))
    assert len(clip_urls) == 3


def test_coloring_by_a_feature_shows_its_value(desktop_page):
    select_point(desktop_page, 1)
    desktop_page.select_option("#color-by", label="obs[0]")
    assert desktop_page.locator("#selected-feature").inner_text() == "obs[0] 30"


def test_unnamed_features_have_a_hint(desktop_page, phone_page):
    assert "--features" in desktop_page.locator("#unnamed-features").inner_text()
    assert phone_page.locator("#unnamed-features").count() == 0


def test_trajectories_have_the_letters_and_colors_of_the_cards(desktop_page):
    read_badges = "badges => badges.map(badge => [badge.textContent, getComputedStyle(badge).backgroundColor])"
    expected = [
        [letter, f"rgb{ImageColor.getrgb(color)}"] for letter, color in zip("ABCDEF", SERIES_COLORS, strict=False)
    ]
    assert desktop_page.locator("#trajectories .badge").evaluate_all(read_badges) == expected
    assert desktop_page.locator(".card-title .badge").evaluate_all(read_badges)[:6] == expected


def test_clips_play_automatically(desktop_page):
    for video in desktop_page.locator("#members video").all():
        expect(video).not_to_have_js_property("currentTime", 0, timeout=TIMEOUT_MS)


def test_pause_and_speed_apply_to_the_clip_of_the_map(desktop_page):
    desktop_page.locator("#members .speed").select_option("2")
    desktop_page.locator("#members .play").click()
    select_point(desktop_page, 4)
    expect(desktop_page.locator("#selected-video")).not_to_have_js_property("readyState", 0, timeout=TIMEOUT_MS)
    paused, rates = (set(read_video_property(desktop_page, name)) for name in ("paused", "playbackRate"))
    desktop_page.locator("#latent-space .play").click()
    assert (paused, rates) == ({True}, {2})
    assert desktop_page.locator("#selected-video").evaluate("video => !video.paused")


def test_controls_show_the_applied_settings_after_the_back_button(desktop_page):
    desktop_page.locator("#members .speed").select_option("4")
    desktop_page.select_option("#color-by", label="obs[3]")
    select_point(desktop_page, 2)
    desktop_page.goto("about:blank")
    desktop_page.go_back()
    speeds = {float(select.input_value()) for select in desktop_page.locator(".speed").all()}
    assert speeds == set(read_video_property(desktop_page, "playbackRate"))
    shows_feature = desktop_page.locator("#selected-feature").inner_text().startswith("obs[3]")
    assert shows_feature == (desktop_page.locator("#color-by").input_value() == "obs[3]")
    checked_label = desktop_page.locator("#latent-map input:checked").get_attribute("aria-label")
    assert checked_label.startswith(desktop_page.locator("#selected-name").inner_text())


def test_clips_are_paused_with_reduced_motion(phone_page):
    assert set(read_video_property(phone_page, "paused")) == {True}
    assert set(phone_page.locator(".play").all_inner_texts()) == {"Play"}


@pytest.mark.parametrize(("page_name", "is_dark"), [("desktop_page", False), ("phone_page", True)])
def test_page_and_charts_follow_the_theme(request, page_name, is_dark):
    page = request.getfixturevalue(page_name)
    assert (read_luminance(page, "body", "backgroundColor") < 128) == is_dark
    assert (read_luminance(page, "h1", "color") > 128) == is_dark
    assert (read_luminance(page, "#training .xtick text", "fill") > 128) == is_dark


def test_each_tap_selects_the_tapped_point(phone_page):
    phone_page.locator("#latent-map").evaluate("map => map.scrollIntoView()")
    selected_indices = []
    boxes = read_point_boxes(phone_page)
    for box in boxes:
        phone_page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        selected_indices.append(read_selected_index(phone_page))
    assert len(boxes) > SAMPLED_COUNT
    assert selected_indices == list(range(len(boxes)))


def test_charts_keep_their_size_when_the_theme_changes(phone_page):
    phone_page.emulate_media(color_scheme="light")
    expect(phone_page.locator("#training .xtick text").first).to_have_css("fill", "rgb(31, 41, 51)")
    heights = [phone_page.locator(name).first.bounding_box()["height"] for name in ("#training", "#training svg")]
    phone_page.emulate_media(color_scheme="dark")
    expect(phone_page.locator("#training .xtick text").first).to_have_css("fill", "rgb(230, 234, 239)")
    assert heights == [360, 360]


@pytest.mark.parametrize("page_name", ["desktop_page", "phone_page"])
def test_no_point_covers_another(request, page_name):
    boxes = read_point_boxes(request.getfixturevalue(page_name))
    distances = [np.hypot(a["x"] - b["x"], a["y"] - b["y"]) for a, b in itertools.combinations(boxes, 2)]
    assert min(distances) >= boxes[0]["width"] >= 24


@pytest.mark.parametrize("page_name", ["phone_page", "comparison_page"])
def test_page_fits_390_pixels(request, page_name):
    assert request.getfixturevalue(page_name).evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("page_name", ["desktop_page", "phone_page"])
def test_long_names_are_not_clipped(request, page_name):
    assert list_overflowing_texts(request.getfixturevalue(page_name), "h3, .heatmap th, .legend > span") == []


def test_feature_means_are_legible_on_a_phone(phone_page):
    cells = phone_page.locator(".heatmap tbody td")
    assert set(cells.evaluate_all("cells => cells.map(cell => getComputedStyle(cell).fontSize)")) == {"16px"}
    assert list_overflowing_texts(phone_page, ".heatmap tbody td") == []


def test_ball_map_places_the_anchor_at_the_center_of_the_chosen_axes(phone_page):
    def read_offset(index):
        area = phone_page.locator("#latent-map").bounding_box()
        box = phone_page.locator(".latent-point").nth(index).bounding_box()
        return (box["x"] + box["width"] / 2 - area["x"]) / area["width"] - 0.5

    assert read_offset(2) < -0.3 < -0.15 < read_offset(0) < 0.15
    phone_page.select_option("#x-axis", index=1)
    phone_page.select_option("#y-axis", index=0)
    assert read_offset(3) > 0.3
    assert phone_page.locator("#y-axis-name").inner_text() == "↑ preference for speed"


def test_ranges_mark_the_features_that_did_not_move(phone_page):
    expected = ["10 to 30; anchor 20", "-1 to 1; anchor 0", "did not move; anchor 1"]
    assert phone_page.locator(".range-row .results").all_inner_texts() == expected
    assert phone_page.locator("#target-feature option").all_text_contents() == FEATURE_NAMES[:2]


def test_members_are_placed_on_the_range(phone_page):
    marks = phone_page.locator(".range-row").first.locator(".range-mark")
    positions = dict(marks.evaluate_all("marks => marks.map(mark => [mark.innerText, parseFloat(mark.style.left)])"))
    assert positions == pytest.approx({"A": 50, "B": 100, "C": 0, "D": 50, "E": 50, "F": 80})


def test_slider_shows_the_latent_and_a_quoted_command(phone_page, ball_family):
    phone_page.select_option("#target-feature", index=1)
    phone_page.locator("#target-step").press("Home")
    phone_page.locator("#target-step").press("ArrowRight")
    *command, assignment = shlex.split(phone_page.locator("#target-command").inner_text())
    assert command == ["manyways", "target", "--", ball_family.source_path]
    assert parse_targets([assignment]) == {FEATURE_NAMES[1]: -0.8}
    latent = np.array(phone_page.locator("#target-latent").inner_text().strip("[]").split(","), float)
    np.testing.assert_allclose(latent, ball_family.find_latent({FEATURE_NAMES[1]: -0.8}), atol=1e-3)


def test_three_seeds_form_a_group_with_an_interval(comparison_page):
    assert comparison_page.locator(".groups tbody th").all_inner_texts() == list(SEED_RETURNS)
    assert read_column(comparison_page, "Seeds") == ["3", "3", "1"]
    # t = 4.303 for two degrees of freedom, and the standard error is 10 / sqrt(3).
    assert read_column(comparison_page, "Return")[:2] == ["110.0 ± 24.8", "200.0 ± 24.8"]
    assert read_column(comparison_page, "Normalized return")[:2] == ["0.50 ± 0.14", "1.00 ± 0.14"]


def test_one_seed_has_the_interval_of_its_episodes(comparison_page):
    # t = 2.365 for seven degrees of freedom, and the standard error is 12 / sqrt(7).
    assert read_column(comparison_page, "Return")[2] == "198.6 ± 10.7"
    half_widths = comparison_page.locator("#tradeoff-0").evaluate("chart => chart.data.map(t => t.error_y.array[0])")
    assert half_widths == pytest.approx([24.8, 24.8, 10.7], abs=0.05)
    assert "one seed" in comparison_page.locator(".notice").inner_text()


def test_return_axis_includes_the_random_policy(comparison_page):
    low, _ = comparison_page.locator("#tradeoff-0").evaluate("chart => chart._fullLayout.yaxis.range")
    assert low <= RANDOM_RETURN


def test_every_metric_is_defined(comparison_page):
    _, _, *columns = comparison_page.locator(".groups thead th").all_text_contents()
    expected = [column.replace("0.9", "floor") for column in columns]
    assert comparison_page.locator("#definitions dt").all_inner_texts() == expected


def test_names_get_the_full_width_on_a_phone(comparison_page):
    widths = comparison_page.locator("tbody th").evaluate_all("cells => cells.map(cell => cell.clientWidth)")
    assert min(widths) > 340


def test_run_names_are_escaped(comparison_page):
    assert comparison_page.locator("details tbody th").first.inner_text() == f"{LONG_RUN_NAME}/0"
