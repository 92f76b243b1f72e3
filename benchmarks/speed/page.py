"""Times a built site in Chromium. Usage: benchmarks/reproduce page --site=dist/web"""

import shutil
import time
from collections.abc import Callable
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from absl import app, flags
from playwright.sync_api import sync_playwright

from benchmarks import common

SITE = flags.DEFINE_string("site", "dist/web", "Built with the default models.")
EXAMPLES = Path(__file__).parents[2] / "examples" / "labelled"
FAKE_CAMERA_FLAGS = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
OBSERVE_LONG_TASKS = """window.longest = 0; new PerformanceObserver((list) => {
    for (const task of list.getEntries()) longest = Math.max(longest, task.duration);
}).observe({ type: "longtask" });"""
COUNT_FRAMES = """async () => {
    let frames = 0;
    new MutationObserver(() => frames++).observe(predictions, { childList: true });
    await new Promise((resolve) => setTimeout(resolve, 4000));
    return frames / 4;
}"""


def time_action(action: Callable[[], object], completion_locator: Any) -> str:
    start = time.perf_counter()
    action()
    completion_locator.wait_for()
    return f"{time.perf_counter() - start:.2f} s"


def add_class(page: Any, name: str) -> None:
    page.fill("#class-name", name)
    page.press("#class-name", "Enter")
    page.get_by_label(f"Upload to {name}").set_input_files(sorted((EXAMPLES / name).iterdir()))
    page.get_by_alt_text(f"Example 3 of {name}").wait_for()


def measure_page(page: Any) -> list[list[str]]:
    ready = page.locator("body[data-offline=true]")
    ready.wait_for()
    add_class(page, "star")
    page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": 4})
    rows = [["Usable on a repeat visit", time_action(page.reload, page.get_by_text("Ready."))]]
    generate = page.get_by_label("Generate more of star").click
    rows.append(["64 drawing samples", time_action(generate, page.locator("#samples canvas").last)])
    for button in ("#close-generated", "#menu-button", "#new-photos", "#camera-button"):
        page.click(button)
    for name in ("star", "fish"):
        add_class(page, name)
    page.locator("#predictions b").wait_for()
    rows.append(["Camera frames a second", f"{page.evaluate(COUNT_FRAMES):.1f}"])
    return [*rows, ["Longest task on the page's thread", f"{page.evaluate('longest'):.0f} ms"]]


def main(_: list[str]) -> None:
    handler = partial(SimpleHTTPRequestHandler, directory=SITE.value)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=FAKE_CAMERA_FLAGS
        )
        page = browser.new_page(viewport={"width": 375, "height": 740})
        page.add_init_script(OBSERVE_LONG_TASKS)
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        common.print_table(["", ""], measure_page(page))


if __name__ == "__main__":
    app.run(main)
