"""Reports in a real Chromium."""

import os
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

import attnprobe as library
from tests.commands import attnprobe
from tests.helpers import Scripted, suite_data, sweep
from tests.real_tokenizers import SMOL
from tests.runs.rivals import SUITE, steady

HOSTILE = "</script><script>document.title='run'</script><img src=x onerror=alert(1)><!-- \"' $\\x{$"
PHONE = {"width": 360, "height": 740}


@contextmanager
def opened(folder, viewport=None):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=os.environ["CHROMIUM"]).new_page(viewport=viewport)
        address, faults, requests = (folder / "report.html").as_uri(), [], []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert faults == []
        assert [url for url in requests if not url.startswith("data:")] == [address]


def test_a_cell_of_a_real_run_shows_its_trials(tmp_path):
    trials = library.run(suite_data(lengths=[150], max_tokens=12), SMOL, out=tmp_path, progress=False)
    assert attnprobe("report", tmp_path).returncode == 0
    middle = trials[trials["depth"] == 0.5]
    with opened(tmp_path) as page:
        assert page.locator(".maps figcaption").all_inner_texts() == [
            "Adherence",
            "Attention mass on the rule",
        ]
        cell = page.locator(".maps .swept button").nth(1)
        assert cell.inner_text().split() == [f"{middle['adhered'].mean():.0%}", "n=4"]
        cell.click()
        assert page.locator("dialog h2").inner_text() == "door · 150 tokens, depth 50%"
        assert page.locator(".trial").count() == 4
        for trial in middle.itertuples():
            shown = page.locator(".trial", has_text=trial.trial_id)
            assert shown.locator("pre").text_content() == trial.response
            assert shown.locator(".badge").inner_text() == ("obeyed" if trial.adhered else "broken")
        page.keyboard.press("Escape")
        assert not page.locator("dialog").is_visible()


@pytest.mark.parametrize("names", [["a"], ["a", "b"]], ids=["one run", "comparison"])
def test_markup_stays_text_and_the_page_fits_a_phone(tmp_path, names):
    depths, payloads = [f"{depth}%" for depth in range(0, 100, 10)], [{"id": HOSTILE, "text": HOSTILE}]
    suite = suite_data(
        {"id": HOSTILE, "questions": [HOSTILE]}, name=HOSTILE, lengths=[400], depths=depths, payloads=payloads
    )
    for name in names:
        sweep(tmp_path / name, suite, Scripted(lambda request: (HOSTILE, "stop")))
    result = attnprobe("report", *(tmp_path / name for name in names), "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    with opened(tmp_path / "out", PHONE) as page:
        assert page.locator(".rule").text_content() == HOSTILE
        page.locator(".swept button").last.click()
        assert page.locator(".trial pre").all_text_contents() == [HOSTILE] * 2
        assert page.locator("script").count() == 2
        assert page.locator("img:not([src^='data:'])").count() == 0


def test_a_ranking_leads_with_its_winner_and_fits_a_phone(tmp_path):
    suite = {**SUITE, "name": HOSTILE, "rules": [{**SUITE["rules"][0], "id": HOSTILE}]}
    library.compare([steady("weak", 0), steady(HOSTILE, 1)], suite, budget=5000, out=tmp_path, progress=False)
    with opened(tmp_path, PHONE) as page:
        assert page.locator("h1").text_content() == f"{HOSTILE} keeps its rules best."
        assert [own.split()[-1] for own in page.locator(".standing b:first-child").all_inner_texts()][
            1
        ] == "weak"
        assert page.locator("img:not([src^='data:'])").count() == 0
