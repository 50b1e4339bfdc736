"""Frames per second that headless Chromium draws from `manyways play`, and how a slider moves the measured feature.

Usage: python benchmarks/viewer_frame_rate.py RUN [--seconds 5] [--panels 1 2 4]
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from playwright.sync_api import Page, expect, sync_playwright

STARTUP_MS = 4000  # Chromium keeps starting processes after the page has loaded
WARMUP_MS = 1000
SLIDER_SPEED = "16"
SLIDER_MS = 3000
# Returns the times at which the page draws frames.
RECORD_FRAME_TIMES = """(milliseconds) => new Promise((resolve) => {
  const times = [];
  const observer = new MutationObserver(() => times.push(performance.now()));
  observer.observe(document.body, { attributeFilter: ["data-frame-count"] });
  setTimeout(() => { observer.disconnect(); resolve(times); }, milliseconds);
})"""


@contextmanager
def start_viewer(run: str) -> Iterator[str]:
    """Yield the URL of a `manyways play` process."""
    command = [sys.executable, "-m", "manyways", "play", run, "--json", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads("".join(process.stdout.readline() for _ in range(3)))["url"]
        finally:
            process.send_signal(signal.SIGINT)


def set_panel_count(page: Page, count: int) -> None:
    panels = page.locator(".panel")
    while (current_count := panels.count()) != count:
        is_adding = current_count < count
        page.locator("#add-panel" if is_adding else ".remove-panel").last.click()
        expect(panels).to_have_count(current_count + (1 if is_adding else -1))


def read_step_count(page: Page) -> int:
    return int(page.locator(".step-count").first.inner_text().split()[-1])


def measure_frame_rate(page: Page, panel_count: int, seconds: float) -> None:
    set_panel_count(page, panel_count)
    page.wait_for_timeout(WARMUP_MS)
    first_step = read_step_count(page)
    start_time = time.perf_counter()
    intervals = np.diff(page.evaluate(RECORD_FRAME_TIMES, 1000 * seconds))
    step_rate = (read_step_count(page) - first_step) / (time.perf_counter() - start_time)
    print(
        f"{panel_count} panels: {len(intervals) / seconds:.1f} frames/s, 95% of intervals under "
        f"{np.quantile(intervals, 0.95):.0f} ms, {step_rate:.1f} steps/s (valid if no episode ended)"
    )


def measure_sliders(page: Page) -> None:
    set_panel_count(page, 1)
    page.select_option("#speed", SLIDER_SPEED)
    for slider in page.locator("#target-sliders .slider").all():
        name = slider.locator(".name").inner_text()
        row = page.locator(".features tr").filter(has=page.get_by_text(name, exact=True))
        for key in ("Home", "End"):
            slider.get_by_role("slider").press(key)
            page.click("#restart")
            page.wait_for_timeout(SLIDER_MS)
            target = slider.locator(".value").inner_text()
            measured = row.locator(".current").inner_text()
            print(f"{name}: target {target}, mean {measured} over {read_step_count(page)} steps")
        slider.get_by_role("checkbox").click()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--panels", type=int, nargs="+", default=[1, 2, 4])
    arguments = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores for the viewer and Chromium together")
    with start_viewer(arguments.run) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(url)
        page.wait_for_selector("body[data-frame-count]")
        page.wait_for_timeout(STARTUP_MS)
        for panel_count in arguments.panels:
            measure_frame_rate(page, panel_count, arguments.seconds)
        measure_sliders(page)


if __name__ == "__main__":
    main()
