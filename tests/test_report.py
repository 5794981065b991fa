import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from commands import evaluate, read
from PIL import Image

from advsieve.report.dashboard import dashboards


@pytest.fixture(scope="module")
def judged(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged") / "<b>"
    evaluate(folder, f"guard={trained / 'trained/guard'}", "limit=8", "logger=wandb")
    return folder


def logged_keys(folder):
    (run,) = folder.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", run]
    records = subprocess.check_output(command, text=True, env=os.environ | {"WANDB_ERROR_REPORTING": "false"})
    return set(re.findall(r'"(\w+/\w+)[".]', records))


def test_every_panel_shows_keys_that_are_logged(trained, judged):
    for dashboard, folder in zip(dashboards("me", "project"), (trained / "trained", judged), strict=True):
        wanted = set(re.findall(r'"(\w+/\w+)"', dashboard._to_model().spec.model_dump_json()))
        # The leaderboard has a run of its own, whose table is checked with it.
        assert len(wanted) >= 10 and wanted - logged_keys(folder) <= {"tables/leaderboard"}


def test_logged_pictures_are_not_black_and_every_image_has_a_row(trained, judged):
    pictures = [
        path
        for folder in (trained / "trained", judged)
        for path in folder.glob("wandb/offline-run-*/files/media/images/**/*.png")
    ]
    assert len(pictures) == 9 and all(np.asarray(Image.open(path)).std() > 10 for path in pictures)
    for name in ("images", "examples"):
        (table,) = judged.glob(f"wandb/offline-run-*/files/media/table/tables/{name}_*.json")
        assert len(json.loads(table.read_text())["data"]) == 56
    (table,) = judged.glob("wandb/offline-run-*/files/media/table/tables/detection_*.json")
    logged, measured = json.loads(table.read_text()), read(judged)[0]["attacks"]["fgsm"]
    (row,) = (each for each in logged["data"] if each[0].startswith("fgsm"))
    assert row[logged["columns"].index("attack success")] == measured["success_rate"]
    assert "pgd/detection_rate" in (judged / "history.csv").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(judged):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto((judged / "report.html").as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].map(each => each.naturalWidth > 100)") == [True] * 8
        assert (
            page.locator(".lead").inner_text().startswith("Of 8 clean images")
            and page.locator("b").count() == 0
        )
        assert page.locator("pre").first.inner_text().startswith("advsieve evaluate")
    assert all(url.startswith(("file:", "data:")) for url in requests)
