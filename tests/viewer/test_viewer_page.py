import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from cursor_game import FEATURE_SCALE, Cursor
from playwright.sync_api import expect
from viewer_sessions import ENV, MARKUP_NAME, compute_greedy_features, make_family
from websockets.sync.client import connect

import manyways
from manyways.storage.run_directory import RunDirectory

TIMEOUT_MS = 30_000
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
# Playwright's wait_for_function needs `eval`, which the page's content security policy forbids.
READ_FEATURE_UNTIL_CLOSE = """async ([expected, tolerance, timeout]) => {
  const deadline = performance.now() + timeout;
  while (true) {
    const value = Number(document.querySelector(".features .current").textContent.replace("\u2212", "-"));
    if (Math.abs(value - expected) < tolerance || performance.now() > deadline) return value;
    await new Promise((resolve) => setTimeout(resolve, 20));
  }
}"""
FEATURE_TOLERANCE = 0.051  # the page prints one decimal
expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture
def run(tmp_path):
    family, _ = make_family()
    family.save(tmp_path)
    return tmp_path


@contextmanager
def open_viewer(browser, run, **context_options):
    """Yield the page once it has drawn a frame, then assert that it logged no error."""
    errors = []
    viewer = manyways.play(run, env=ENV, episodes=4, browser=False, block=False, on_start=None)
    with viewer, browser.new_context(**context_options) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(viewer.url)
        page.wait_for_selector("body[data-frame-count]")
        yield page
    assert errors == []


def wait_for_feature(page, expected):
    shown = page.evaluate(READ_FEATURE_UNTIL_CLOSE, [float(expected), FEATURE_TOLERANCE, TIMEOUT_MS])
    assert shown == pytest.approx(expected, abs=FEATURE_TOLERANCE)


def save_member(page, name):
    page.get_by_label("Name of the new member").fill(name)
    page.keyboard.press("Enter")


def test_moving_a_slider_by_keyboard_changes_the_measured_feature(browser, run):
    family = manyways.load(run)
    low, high = (compute_greedy_features(family, family.find_latent({"side": value}))[0] for value in (5, 15))
    assert abs(high - low) > 4 * FEATURE_TOLERANCE
    with open_viewer(browser, run) as page:
        page.get_by_label("Greedy").press("Space")
        for key, expected in [("Home", low), ("End", high)]:
            page.get_by_role("slider", name="side").press(key)
            wait_for_feature(page, expected)


def test_saved_member_is_measured_and_survives_a_restart(browser, run):
    with open_viewer(browser, run) as page:
        page.get_by_role("slider", name="side").press("End")
        expect(page.get_by_label("Hold side")).to_be_checked()
        save_member(page, "<b>wide</b>")
        expect(page.get_by_role("status")).to_contain_text("Saved '<b>wide</b>'")
    member = manyways.load(run).members["<b>wide</b>"]
    assert (member.episodes, member.mean_return, member.kept) == (4, 20, True)
    with open_viewer(browser, run) as page:
        page.get_by_label("Member of panel 1").select_option("<b>wide</b>")
        expect(page.locator(".results").first).to_contain_text("on 4 episodes")


def test_key_moves_the_agent_of_the_person(browser, run):
    with open_viewer(browser, run) as page:
        page.get_by_role("button", name="Take control").press("Enter")
        expect(page.locator(".banner").first).to_have_text("Press a control to start")
        page.keyboard.down("ArrowLeft")
        wait_for_feature(page, -FEATURE_SCALE)
        page.keyboard.press("Escape")
        expect(page.get_by_role("button", name="Take control")).to_be_focused()


def test_page_follows_training_and_saves_nothing_until_it_ends(browser, run):
    directory = RunDirectory(run)
    checkpoint, _ = make_family(seed=1)
    checkpoint.feature_map = None
    checkpoint.summary["steps"] = 12_345
    with open_viewer(browser, run) as page:
        page.get_by_label("Greedy").check()
        with directory.locked():
            directory.mark_unfinished()
            checkpoint.save_unguarded(directory.family)
            expect(page.locator(".heading")).to_contain_text("12,345 steps · following training")
            wait_for_feature(page, compute_greedy_features(checkpoint, "m1")[0])
            page.locator("#latent-map").click(position={"x": 150, "y": 95})
            expect(page.get_by_label("Member of panel 1")).to_have_value("")
            save_member(page, "right")
            expect(page.get_by_role("status")).to_contain_text("Another process is writing")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("Saved 'right'")
    assert manyways.load(run).latent("right") == pytest.approx([0.58, 0], abs=0.03)


def test_page_fits_a_phone_and_shows_markup_as_text(browser, run):
    with open_viewer(browser, run, **PHONE) as page:
        page.get_by_role("button", name="Add panel").tap()
        page.get_by_role("button", name="Take control").tap()
        expect(page.locator(".human-controls button")).to_have_count(4)
        expect(page.get_by_label("Member of panel 2").locator(":checked")).to_have_text(MARKUP_NAME)
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_failing_environment_pauses_with_its_error_and_a_failing_renderer_leaves_plots(browser, run, monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("probe failure")

    family = manyways.load(run)
    viewer = manyways.play(family, env=Cursor, browser=False, block=False, on_start=None)
    with viewer, browser.new_context() as context:
        page = context.new_page()
        page.goto(viewer.url)
        page.wait_for_selector("body[data-frame-count]")
        monkeypatch.setattr(Cursor, "render", raise_error)
        expect(page.get_by_role("status")).to_contain_text("the panels show feature plots: probe failure")
        monkeypatch.setattr(Cursor, "step", raise_error)
        expect(page.get_by_role("status")).to_contain_text("failed in step: RuntimeError: probe failure")
        expect(page.locator("#pause")).to_have_text("Play")


def test_command_prints_its_url_as_json_and_stops_on_an_interrupt(run):
    command = [sys.executable, "-m", "manyways", "play", str(run), "--env", ENV, "--member", "m1", "--json"]
    with subprocess.Popen([*command, "--no-browser"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads("".join(process.stdout.readline() for _ in range(3)))["url"]
            with connect(url.replace("http:", "ws:").replace("/?", "/socket?"), proxy=None) as socket:
                state = json.loads(socket.recv(TIMEOUT_MS / 1000))
            process.send_signal(signal.SIGINT)
            process.wait(TIMEOUT_MS / 1000)
        finally:
            process.kill()
    assert [panel["member"] for panel in state["panels"]] == ["m1"]
    assert process.returncode == 0
