"""The report, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from student_ext.audit import LabelIssues
from student_ext.data import load, write_csv
from tests.layouts import save_image

NAMES = ("=1+1", '</script><b class="x">&amp; 豹', "cat, {{ 7 * 7 }}")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def report(browser):
    """Opens issues.html. The page must log no error and fetch nothing."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))

    def show():
        page.goto(Path("issues.html").absolute().as_uri())
        return page

    yield show
    page.close()
    assert not problems


def saved(page):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(download.value.suggested_filename)
    return download.value.suggested_filename


def test_the_whole_round(clusters, run, report):
    x, given, true = clusters()
    right = np.flatnonzero(given == true)
    x[right[1]] = x[right[0]]
    np.save("x.npy", x)
    paths = [f'-<i>"{row}.png' for row in range(len(x))]
    for path, label in zip(paths, true, strict=True):
        save_image(Path("images", path), label)
    write_csv("y.csv", ("file", "label"), zip(paths, (NAMES[n] for n in given), strict=True))
    run("audit x.npy y.csv -o issues.csv")
    page = report()
    cards = page.locator("article")
    rows = [paths.index(name) for name in page.locator("article .id").all_text_contents()]
    assert set(rows[:12]) == set(np.flatnonzero(given != true)) and set(rows[12:]) == {*right[:2]}
    assert page.locator("article .given").all_text_contents() == [NAMES[given[n]] for n in rows]
    assert page.locator("b, i").count() == 0
    assert page.evaluate("[...document.images].map(i => i.naturalWidth)") == [32] * 14
    assert {*NAMES} < {*page.locator("#classes td").all_text_contents()}

    other = 3 - given[rows[3]] - true[rows[3]]
    page.keyboard.type(f"rdkc{NAMES[other][:3]}\ndu")
    cards.nth(5).get_by_role("button", name="Drop").click()
    cards.nth(6).get_by_role("button", name="Drop").click(click_count=2)  # and taken back
    page.reload()
    assert page.inner_text("#status") == "5 decided"
    assert cards.nth(3).locator(".verdict").text_content() == f"Now {NAMES[other]}"

    page.select_option("#kind", "duplicates")
    page.click("#rest")
    verdicts = page.locator(".verdict").all_text_contents()
    assert verdicts == ["Kept", "Dropped"]
    page.select_option("#kind", "wrong")
    page.select_option("#class", "1")
    page.check("#undecided")
    shown = page.locator("#class option:checked").text_content()
    in_class = [n for n in (rows[4], *rows[6:12]) if shown in (NAMES[given[n]], NAMES[true[n]])]
    assert page.locator("article .id").all_text_contents() == [paths[n] for n in in_class]

    run(f"clean y.csv {saved(page)} -o cleaned.csv")
    want = dict(enumerate(given)) | {rows[0]: true[rows[0]], rows[3]: other}
    for row in (rows[1], rows[5], rows[13]):
        del want[row]
    data = load("cleaned.csv")
    got = {data.train.path(n).name: data.classes[y] for n, y in enumerate(data.train.labels)}
    assert got == {paths[row]: NAMES[label] for row, label in want.items()}


def test_20000_flagged_texts(report, table):
    rows = np.arange(24_000)
    flagged = rows < 20_000
    issues = LabelIssues(rows // 2, flagged, rows / 40_000, rows % 2, (rows + flagged) % 2, [*"ab"])
    issues.save("issues.csv", text=lambda row: f"<!--<script>{row}</script>")
    page = report()
    assert page.locator("*").count() < 2000  # one page of cards, however many there are
    page.click("#next")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text(".current .text") == "<!--<script>59</script>"
    page.click("#rest")
    page.reload()
    decisions = table(saved(page))
    assert [int(row["position"]) for row in decisions] == list(range(20_000))
    assert all({row["given_label"], row["new_label"]} == {"a", "b"} for row in decisions)
    page.select_option("#kind", "doubtful")
    assert page.inner_text(".current .text") == "<!--<script>20000</script>"
