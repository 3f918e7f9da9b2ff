"""Take screenshots of the app with a CC BY image of the dataset, in both themes, on a desktop and on a phone."""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

from cxr_hf.data.parquet import load_split
from cxr_hf.ui.server import launch_app

README_IMAGE_ID = "41182_2020_203_Fig4_HTML"  # the README credits it
# (theme, width)
VIEWS = {"light": ("light", 1280), "dark": ("dark", 1280), "phone": ("light", 390), "phone-dark": ("dark", 390)}
BATCH_SIZE = 8
# The selectors of the elements that each tab renders last. Compare and Texture prepare the large models.
READY_SELECTORS = {
    "Predict": ["#prediction .cxr-overlay", "#evaluation h2"],
    "Compare": ["#comparison:not(:has(progress)) .cxr-overlay"],
    "Batch": ["#batch-table tbody tr"],
    "Leaderboard": ["#leaderboard svg", "#details img"],
    "Texture": ["#texture img[alt^=Lung]"],
}


def capture_tabs(page: Page, view: str, tabs: list[str], files: list[Path], output: Path) -> None:
    page.locator("#upload input[type=file]").set_input_files(files[0])
    expect(page.locator("#prediction .cxr-overlay")).to_be_visible(timeout=600_000)
    for tab in tabs:
        page.get_by_role("tab", name=tab).click()
        if tab == "Batch":
            page.locator("#batch-upload input[type=file]").set_input_files(files)
        for selector in READY_SELECTORS[tab]:
            expect(page.locator(selector).first).to_be_visible(timeout=600_000)
        page.wait_for_timeout(1000)  # for the fade
        page.screenshot(path=output / f"{tab.lower()}-{view}.png", full_page=True)
        if (tab, view) == ("Predict", "light"):
            page.screenshot(path=output / "app.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("id", nargs="?", default=README_IMAGE_ID, help="part of the id of an image in the test split")
    parser.add_argument("--output", type=Path, required=True, help="gets <tab>-<view>.png, and app.png for the README")
    parser.add_argument("--views", nargs="+", choices=VIEWS, default=list(VIEWS))
    parser.add_argument("--tabs", nargs="+", choices=READY_SELECTORS, default=list(READY_SELECTORS))
    arguments = parser.parse_args()
    rows = load_split(arguments.dataset, "test")
    indices = [index for index, image_id in enumerate(rows["id"][:]) if arguments.id in image_id]
    if len(indices) != 1:
        parser.error(f"id must match one image of the test split, and {arguments.id!r} matches {len(indices)}")
    images = [rows[indices[0]]["image"], *rows[:BATCH_SIZE]["image"]]
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, launch_app() as app, sync_playwright() as playwright:
        files = [Path(directory, f"ward-{index}.jpg" if index else "chest.jpg") for index in range(len(images))]
        for file, image in zip(files, images, strict=True):
            file.write_bytes(image["bytes"])
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for view in arguments.views:
            theme, width = VIEWS[view]
            page = browser.new_page(viewport={"width": width, "height": 900})
            page.goto(f"{app.local_url}?__theme={theme}")
            capture_tabs(page, view, arguments.tabs, files, arguments.output)
            page.close()
