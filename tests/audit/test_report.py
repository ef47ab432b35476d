"""The report in a real browser, through to what `clean` writes."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from student_ext.audit import LabelIssues
from student_ext.data import load, write_csv
from tests.layouts import class_folders, save_image

NAMES = ("=1+1", '</script><b class="x">&amp; 豹', "cat, {{ 7 * 7 }}")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
STORED = Path(__file__).parent / "stored"


class Reviewer:
    """A person with a browser of their own."""

    def __init__(self, page):
        self.page = page
        page.on("filechooser", lambda _: None)  # playwright needs a moment to start listening

    def open(self, name="issues.html"):
        self.page.goto(Path(name).absolute().as_uri())
        self.page.wait_for_selector("#status:not(:empty)")
        return self

    def type(self, keys):
        self.page.keyboard.type(keys)
        return self

    def card(self, id):
        return self.page.locator("article", has=self.page.locator(f".id:text-is('{id}')"))

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def verdicts(self):
        pairs = zip(self.texts("article .id"), self.texts(".verdict"), strict=True)
        return {id: verdict for id, verdict in pairs if verdict}

    def status(self):
        return self.page.inner_text("#status")

    def save(self, name=None):
        with self.page.expect_download() as download:
            self.type("s")
        download.value.save_as(name := name or download.value.suggested_filename)
        return name

    def load(self, *names):
        self.page.evaluate("document.getElementById('notice').textContent = ''")
        with self.page.expect_file_chooser() as chooser:
            self.type("l")
        chooser.value.set_files(names)
        return self.page.inner_text("#notice:not(:empty)")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def reviewer(browser):
    """Opens issues.html in a new browser profile. The page must log no error and fetch nothing."""
    contexts, problems = [], []

    def start():
        contexts.append(context := browser.new_context())
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda message: problems.append(message.text))
        context.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r))
        return Reviewer(context.new_page()).open()

    yield start
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def photos():
    class_folders(Path("photos"), per_class=4, test=0)


@pytest.fixture
def cleaned(run, table):
    """Runs `clean`, and returns the new label or the action of each sample that it names."""

    def changes(arguments):
        shutil.rmtree("out", ignore_errors=True)
        run(f"clean {arguments} -o out")
        return {row["id"]: row["new_label"] or row["action"] for row in table("out/changes.csv")}

    return changes


def texts(rows, name="t.csv"):
    write_csv(name, ("text", "label"), rows)
    return name


def test_the_whole_round_with_awkward_names(clusters, run, reviewer):
    x, given, true = clusters()
    right = np.flatnonzero(given == true)
    x[right[1]] = x[right[0]]
    np.save("x.npy", x)
    paths = [f'-<i>"{row}.png' for row in range(len(x))]
    for row, path in enumerate(paths):
        save_image(Path("images", path), true[row], seed=row)
    write_csv("y.csv", ("file", "label"), zip(paths, (NAMES[n] for n in given), strict=True))
    run("audit x.npy y.csv -o issues.csv")
    me = reviewer()
    rows = [paths.index(name) for name in me.texts("article .id")]
    assert set(rows[:12]) == set(np.flatnonzero(given != true)) and set(rows[12:]) == {*right[:2]}
    assert me.texts("article .given") == [NAMES[given[n]] for n in rows]
    assert me.page.locator("b.x, i").count() == 0
    assert me.page.evaluate("[...document.images].map(i => i.naturalWidth)") == [32] * 14
    assert {*NAMES} < {*me.texts("#classes td")}

    other = 3 - given[rows[3]] - true[rows[3]]
    me.type(f"rdkc{NAMES[other][:3]}\ndu").type("vvp").open()
    assert me.status() == "6 decided, 6 unsaved" and me.texts(".verdict") == ["Kept", "Dropped"]
    saved = me.save()
    assert reviewer().load(saved) == f"Loaded 6 decisions from {saved}."

    run(f"clean y.csv {saved} -o cleaned.csv")
    want = dict(enumerate(given)) | {rows[0]: true[rows[0]], rows[3]: other}
    del want[rows[1]], want[rows[13]]
    data = load("cleaned.csv")
    got = {data.train.path(n).name: data.classes[y] for n, y in enumerate(data.train.labels)}
    assert got == {paths[row]: NAMES[label] for row, label in want.items()}


def test_decisions_last_across_audits_and_reach_no_other_data(photos, audit, reviewer, cleaned):
    audit("photos", wrong=["bird/0.png", "bird/1.png", "cat/0.png", "cat/1.png"])
    me = reviewer().type("drkd")
    for path in Path("photos").rglob("*.png"):
        save_image(Path("other", *path.parts[1:]), 7, seed=len(list(Path("other").rglob("*"))))
    audit("other", name="other.csv")
    assert me.open("other.html").status() == "0 decided"

    save_image(Path("photos/bird/+new.png"), 0, seed=50)
    os.rename("photos/bird/1.png", "photos/bird/renamed.png")
    audit("photos", wrong=["bird/+new.png", "bird/renamed.png", "cat/0.png"], name="next/i.csv")
    assert me.open("next/i.html").verdicts() == {"bird/renamed.png": "Now cat", "cat/0.png": "Kept"}
    saved = me.save()
    os.remove("photos/cat/1.png")
    want = {"bird/0.png": "drop", "bird/renamed.png": "cat", "cat/1.png": "skip"}
    assert cleaned(f"photos {saved}") == want

    audit("out", wrong=["cat/renamed.png"])  # the model still doubts what was decided
    assert me.open().verdicts() == {"cat/renamed.png": "Kept"}
    assert "not in this data: 4" in me.open("other.html").load(saved)


@pytest.mark.parametrize("seed", range(3))
def test_the_page_and_clean_agree_on_where_decisions_go(audit, reviewer, cleaned, seed):
    rng = np.random.default_rng(seed)
    rows = [(f"text {rng.integers(30)}", "abc"[rng.integers(3)]) for _ in range(50)]
    audit(texts(rows))
    me = reviewer().type("".join(rng.choice([*"dr"], 50)))
    saved = me.save()
    audit(texts([rows[n] for n in rng.integers(50, size=55)]))
    shown = {id: v.removeprefix("Now ") for id, v in me.open().verdicts().items()}
    me.page.select_option("#kind", "flagged")
    assert 10 < len(shown) < 55
    for name in (saved, me.save("again.csv")):
        cleaned(f"t.csv {name} --allow-empty-classes")
        made = np.loadtxt("out/changes.csv", str, delimiter=",", skiprows=1)
        assert {r[0]: r[3] or "Dropped" for r in made if r[1] != "skip"} == shown


def test_an_audit_without_fingerprints_keeps_its_decisions_to_itself(reviewer):
    rows = np.arange(4)
    for name, quality in (("issues.csv", rows / 10), ("other.csv", rows / 20)):
        LabelIssues(rows, rows >= 0, quality, rows % 2, 1 - rows % 2, [*"ab"]).save(name)
    me = reviewer().type("d")
    assert me.open("other.html").verdicts() == {} and me.open().verdicts() == {"0": "Dropped"}


def test_two_people_merge_their_work(photos, audit, reviewer, run, cleaned):
    audit("photos", wrong=[f"bird/{n}.png" for n in range(4)])
    anna = reviewer().type("ddk").save("anna.csv")
    me = reviewer().type("dr")
    mine = me.save("mine.csv")
    message = "bird/1.png: drop in anna.csv, line 3; relabel to 'cat' in mine.csv, line 3"
    run(f"clean photos {anna} {mine} -o out", message)

    me.load(anna)
    assert me.open().status() == "2 decided, 1 conflict, 2 unsaved"
    assert me.texts(".rivals button") == ["1 Now cat (here)", "2 Dropped (anna.csv)"]
    run(f"clean photos {me.save()} -o out", "the decisions conflict on 1 of")
    assert me.type("2").status() == "3 decided, 1 unsaved"
    assert cleaned(f"photos {me.save()}") == {"bird/0.png": "drop", "bird/1.png": "drop"}

    elsewhere = reviewer()
    Path("excel.csv").write_text(Path(me.save()).read_text().replace('"', "").replace(",", ";"))
    elsewhere.load("excel.csv")
    assert elsewhere.status() == "3 decided, all saved"
    assert "issues.csv was not loaded: it needs the columns" in elsewhere.load("issues.csv")


def test_decisions_of_format_2_load(audit, reviewer, cleaned):
    shutil.copy(STORED / "vectors.npz", ".")
    audit("vectors.npz", wrong=[5, 12])
    me = reviewer()
    me.load(STORED / "vectors.decisions.csv")
    assert me.verdicts() == {"5": "Now =b", "12": "Dropped"}
    assert cleaned(f"vectors.npz {me.save()}") == {"5": "'=b", "12": "drop", "33": "drop"}


def test_duplicates_are_chosen_as_a_group(audit, reviewer, cleaned):
    class_folders(Path("photos"), per_class=24, test=0)
    save_image(Path("photos/dog/large.png"), 2, size=300)
    groups = [["dog/0.png", "dog/large.png", "bird/0.png"], ["dog/1.png", "dog/2.png"]]
    groups += [["dog/3.png", "dog/4.png"], ["dog/5.png", "dog/6.png"]]
    wrong = [f"{name}/{n}.png" for name in ("bird", "cat") for n in range(1, 24)]
    audit("photos", wrong + [f"dog/{n}.png" for n in range(10, 22)], groups)
    me = reviewer()
    assert len(me.texts("article")) == 58  # the next group does not fit whole
    me.page.keyboard.press("PageDown")
    assert me.texts("section .title")[:2] == ["3 duplicates with different labels", "2 duplicates"]
    size = os.path.getsize("photos/dog/large.png") / 1000
    assert me.card("dog/large.png").locator(".size").inner_text() == f"300 × 300, {size:.1f} kB PNG"

    me.card("dog/large.png").focus()
    me.type("og")
    me.card("dog/3.png").get_by_role("button", name="Drop").click()  # so the other is advised
    me.card("dog/6.png").get_by_role("button", name="Keep", exact=True).click()
    me.page.click("#accept-page")
    dropped = ["dog/0.png", "bird/0.png", "dog/3.png", "dog/5.png"]
    for flags in ("", "issues.csv --wrong-labels keep"):
        assert cleaned(f"photos {me.save()} {flags}") == dict.fromkeys(dropped, "drop")


def test_a_copy_in_the_test_set_is_shown_beside_its_sample(clusters, run, reviewer, cleaned):
    x, given, _ = clusters(noise=0)
    np.savez("d.npz", x_train=x, y_train=given, x_test=x[[7, 7]], y_test=[2, 0])
    run("audit d.npz -o issues.csv --epochs 1")
    me = reviewer()
    assert "Test samples that copy a training sample: 2" in me.page.inner_text("#summary")
    me.page.select_option("#kind", "leaks")
    assert me.page.inner_text(".leak").splitlines() == [
        "2 copies in a test set",
        "test:0",
        "labelled 2",
    ]
    assert cleaned(f"d.npz {me.type('d').save()}") == {"7": "drop"}


def test_keys_go_where_the_eye_is(photos, audit, reviewer):
    audit("photos")
    me = reviewer()
    press = me.page.keyboard.press
    press("Tab"), press("Tab"), press("d")
    assert me.verdicts() == {"bird/2.png": "Dropped"}
    press("ArrowDown")
    below = me.page.locator(".current").bounding_box()
    assert below["x"] == me.card("bird/3.png").bounding_box()["x"]

    me.page.focus("#kind")
    me.type("k")
    assert me.status() == "2 decided, 2 unsaved" and me.page.input_value("#kind") == "flagged"
    me.type("hfbird\n")
    assert me.texts("article .id")[:3] == ["bird/0.png", "bird/1.png", "bird/3.png"]
    assert not [id for id in me.texts("article .id") if id.startswith("cat")]
    me.card("bird/1.png").get_by_role("button", name="Drop").dblclick()
    assert me.verdicts() == {"bird/1.png": "Dropped"}
    assert me.type("x").verdicts() == {} and me.type("uu").verdicts() == {}


def test_it_is_plain_what_is_unsaved_in_every_tab(photos, audit, reviewer):
    audit("photos")
    me = reviewer().type("dk")
    tab = Reviewer(me.page.context.new_page()).open()
    assert (
        me.page.title().startswith("Unsaved") and me.page.locator(".unsaved:visible").count() == 2
    )
    me.save()
    assert me.status() == "2 decided, all saved" and me.page.title() == "Label audit"
    assert me.type("u").status() == "1 decided, 1 unsaved"
    tab.page.wait_for_selector("#status:text-is('1 decided,')")
    with me.page.expect_event("dialog") as dialog:
        me.page.close(run_before_unload=True)
    assert dialog.value.type == "beforeunload"
    dialog.value.accept()


def test_long_texts_expand_and_classes_are_found_by_any_word(audit, reviewer):
    names = [f"terrier {n}" for n in range(150)] + ["n02 Crème-coloured Welsh terrier"]
    audit(texts([(f"{n} " + "word " * 1000 + "END", name) for n, name in enumerate(names * 2)]))
    me = reviewer()
    assert len(me.page.inner_text(".current .text")) < 500
    assert me.type("e").page.inner_text(".current .text").endswith("word END")
    assert me.type("cwelsh creme\n").verdicts() == {"0": f"Now {names[-1]}"}
    assert me.type("fwelsh\n").page.inner_text("#class") == names[-1]


def test_the_printed_commands_run(audit, reviewer, run, table, monkeypatch):
    rows = [(f"text {n}", "ab"[n % 2], "cd"[n // 3]) for n in range(6)]
    write_csv("my data/it's.csv", ("the words", "label", "mine"), rows)
    audit("my data/it's.csv", wrong=[0, 3], text_column="the words", label_column="mine")
    me = reviewer().type("r")
    me.save()
    assert me.page.locator("pre").first.is_visible()
    record = Path("it's-cleaned/changes.csv").absolute()
    monkeypatch.chdir("my data")
    for command, want in zip(me.texts("pre"), (["relabel"], ["relabel", "drop"]), strict=True):
        run(command.removeprefix("student-ext "))
        assert [row["action"] for row in table(record)] == want
        shutil.rmtree(record.parent)


def test_20000_flagged_texts(reviewer, table):
    rows = np.arange(24_000)
    flagged = rows < 20_000
    issues = LabelIssues(rows // 2, flagged, rows / 40_000, rows % 2, (rows + flagged) % 2, [*"ab"])
    issues.save("issues.csv", text=lambda row: f"<!--<script>{row}</script>")
    me = reviewer()
    assert me.page.locator("*").count() < 2000  # one page of cards, however many there are
    me.page.click("#next")
    me.page.keyboard.press("ArrowLeft")
    assert me.page.inner_text(".current .text") == "<!--<script>59</script>"
    assert me.type("p").status().startswith("60 decided")
    me.page.click("#accept-all")
    decisions = table(me.open().save())
    assert [int(row["position"]) for row in decisions] == list(range(20_000))
    assert all({row["given_label"], row["new_label"]} == {"a", "b"} for row in decisions)
    assert me.open().type("u").status().startswith("60 decided")
    assert me.open().type("u").status().startswith("0 decided")
