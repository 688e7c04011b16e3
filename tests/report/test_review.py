"""The review page in a real browser, its server's guards, and its statistics."""

import json
import os
import re
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import requests
from playwright.sync_api import expect

import ray_caption
from ray_caption import InputError
from ray_caption.reviewing.estimates import error_rates, share
from ray_caption.storage import lock
from tests.support.corrections import correct
from tests.support.deliveries import set_captions
from tests.support.local import rows_by_name
from tests.support.running import is_loopback, listening, running, wait_for
from tests.support.scenes import scene_bytes, write_photos

SCRIPT = "a <script>alert(1)</script> <img src=x onerror=alert(2)> zebra"
ACCENTED, GONE = "Été <b>à & Noël.jpg", "4.jpg"
OURS = {"0.jpg": SCRIPT, "1.jpg": "a cat", "2.jpg": "a dog", "3.jpg": "a cow", GONE: "a hen", ACCENTED: "a fox"}
CONFIDENCES = dict.fromkeys(OURS, 0.9) | {"1.jpg": 0.05, "2.jpg": 0.1}
THEIRS = OURS | {"0.jpg": "<i>a horse</i>", "1.jpg": "A cat.", "2.jpg": "a wolf", "3.jpg": "an ox"}
WRONG = {"1.jpg", "3.jpg"}
expect.set_options(timeout=120_000)


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(5))
    (tmp_path / "photos" / ACCENTED).write_bytes(scene_bytes(9))
    (tmp_path / "photos/bad.jpg").write_text("no photo, but a secret")
    return tmp_path / "photos"


@pytest.fixture
def out(caption, photos, tmp_path):
    caption(photos, tmp_path / "out")
    set_captions(tmp_path / "out", OURS, CONFIDENCES)
    return tmp_path / "out"


@contextmanager
def served(folder, *arguments):
    with running(folder / "log", "review", *arguments) as process:
        yield process, wait_for(lambda: re.search(r"(http://\S+)\n", (folder / "log").read_text()))[1]


class Tab:
    """Works by keyboard alone."""

    def __init__(self, context, url, problems):
        self.page = context.new_page()
        self.page.on("pageerror", lambda error: problems.append(error))
        self.page.on("dialog", lambda dialog: problems.append(dialog))
        self.page.on("request", lambda each: each.url.startswith(url.partition("?")[0]) or problems.append(each.url))
        self.page.goto(url)
        self.press()

    def press(self, *keys):
        for key in keys or [None]:
            if key:
                self.page.keyboard.press(key)
            expect(self.page.locator("body")).to_have_attribute("aria-busy", "false")
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    def enter(self, text):
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.insert_text(text)
        self.press("Enter")

    def text(self, selector):
        return self.page.locator(selector).all_text_contents()

    @property
    def name(self):
        return self.text("#stage small")[0].partition(",")[0]


def test_judging_correcting_searching_and_comparing_outlive_a_kill(browser, caption, photos, out, tmp_path):
    caption(photos, tmp_path / "other")
    set_captions(tmp_path / "other", THEIRS)
    (photos / GONE).write_text("no longer a photo")
    context, problems, arguments = browser.new_context(viewport={"width": 360, "height": 700}), [], [out]
    arguments += ["--against", tmp_path / "other"]
    with served(tmp_path, *arguments) as (process, url):
        assert {is_loopback(address) for address, _ in listening(process)} == {True}
        tab = Tab(context, url, problems)
        for _ in range(3):  # Those of 1.jpg differ only in their capitals and full stops.
            name, shown = tab.name, tab.text("#stage .choices span")
            assert sorted(text.lower() for text in shown) == sorted(f"{each[name]}." for each in (OURS, THEIRS))
            better = (THEIRS if name == "3.jpg" else OURS)[name]
            tab.press("a" if shown[0].lower() == f"{better}." else "d")

        tab.press("1")
        first = tab.name
        tab.press("r" if first in WRONG else "w", "b")  # A slip, which is taken back.
        assert tab.name == first
        for _ in OURS:
            assert tab.text("#stage .caption") == [OURS[tab.name]]
            if tab.name == GONE:
                expect(tab.page.locator("#stage .gone")).to_be_visible()
            else:
                expect(tab.page.locator("#stage img")).to_have_js_property("naturalWidth", 48)
            tab.press("s" if tab.name == GONE else "w" if tab.name in WRONG else "r")
        expect(tab.page.locator("#overall")).to_contain_text("Wrong: 40%")

        tab.press("2")
        second_tab = Tab(context, f"{url}#doubtful", problems)
        assert tab.name == second_tab.name == "1.jpg"
        tab.press("e")
        tab.enter("from the first tab")
        second_tab.press("e")
        second_tab.enter("from the second tab")
        assert "changed elsewhere" in second_tab.text("#problem")[0]
        assert second_tab.text("#stage .caption") == ["from the first tab"]
        second_tab.press("Enter")
        assert tab.name == second_tab.name == "2.jpg"
        tab.press("r", "3")

        tab.enter("fox")
        assert tab.text("#cards small") == [ACCENTED]
        tab.press("e")
        tab.enter("Zoë's <script>alert(3)</script> vixen")
        tab.press("3")
        tab.enter("zebra")
        assert tab.text("#cards .caption") == [SCRIPT]
        tab.press("e")
        tab.enter("a slip")
        tab.press("u", "3")
        tab.enter("vixen")
        assert tab.text("#cards small") == [ACCENTED]

        process.kill()
        process.wait()
        tab.press("e")
        tab.enter("typed after the kill")
        assert "was not done" in tab.text("#problem")[0]
        expect(tab.page.locator("#cards textarea")).to_have_value("typed after the kill")

    peoples = {ACCENTED: "Zoë's <script>alert(3)</script> vixen", "2.jpg": "a dog", "1.jpg": "from the second tab"}
    with served(tmp_path, *arguments) as (process, url):
        tab = Tab(context, url, problems)
        expect(tab.page.locator("#comparison")).to_contain_text("this output 2, the other 1")
        for queue in "512":
            tab.press(queue)
            assert tab.text("#stage .caption") == ["Nothing is left here."]
        tab.press("4", "ArrowRight")
        assert dict(zip(tab.text("#cards small"), tab.text("#cards .caption"), strict=True)) == peoples
        assert tab.text("figure:focus small") == ["2.jpg"]
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert ray_caption.review(out, serve=False).report()["overall"]["share"] == 0.4
    rows = rows_by_name(out).values()
    assert {os.path.basename(row["uri"]): row["caption"] for row in rows if row["origin"] == "person"} == peoples
    context.close()
    assert problems == []


def ask(review, path, expected=200, **fields):
    reply = requests.post(review.url.replace("/?", f"/{path}?"), json=fields, timeout=120)
    assert reply.status_code == expected, reply.text
    return reply.json()


def judge(review, count):
    for _ in range(count):
        card = ask(review, "next", queue="sample")["card"]
        ask(review, "judge", uri=card["uri"], caption=card["model_caption"], verdict="wrong", is_sampled=True)


def test_it_answers_only_its_own_page_and_serves_only_the_outputs_photos(photos, out, tmp_path):
    (tmp_path / "private.jpg").write_bytes(scene_bytes(1))
    with ray_caption.review(out) as review:
        home, _, token = review.url.partition("?token=")
        fields = json.dumps({"uri": f"{photos}/1.jpg", "seen": "a cat", "caption": "not ours"})

        def status(path, token=token, data=None, uri=None, **headers):
            given = {"params": {"token": token, "uri": uri}, "headers": headers, "data": data, "timeout": 120}
            return requests.request("POST" if data else "GET", home + path, **given).status_code

        for path, given in {"": {}, "photo": {"uri": f"{photos}/1.jpg"}, "correct": {"data": fields}}.items():
            faults = [{"token": None}, {"token": "é"}, {"Host": "a.invalid"}, {"Origin": "http://127.0.0.1:1"}]
            assert [status(path, **given, **fault) for fault in faults] == [403] * 4
        assert status("") == status("photo", uri=f"{photos}/1.jpg", Host="localhost:9000") == 200
        for uri in (tmp_path / "private.jpg", f"{photos}/../private.jpg", photos / "bad.jpg", None):
            assert status("photo", uri=uri) == 404
        assert [status("correct", data=data) for data in ("[", fields.replace("not ours", " "))] == [400, 400]
        with pytest.raises(InputError, match="Choose another `port`"):
            ray_caption.review(out, port=int(home.split(":")[2].strip("/")))
    assert not (out / "_review").exists()


def test_it_works_in_s3_beside_a_running_job(caption, executor, photos, bucket):
    out = f"{bucket}/out"
    caption(photos, out, limit=2)

    def reviewing(blocks):
        assert lock.is_held(out)
        judge(review, 2)
        card = ask(review, "correct", uri=f"{photos}/1.jpg", seen=seen, caption="by hand")
        assert (card["caption"], card["model_caption"]) == ("by hand", seen)
        yield from blocks

    with ray_caption.review(out) as review:
        seen = ask(review, "correct", uri=f"{photos}/1.jpg", seen=None, caption=None, expected=409)["card"]["caption"]
        executor.tamper = reviewing
        caption(photos, out)
        assert ask(review, "next", queue="sample")["left"] == 4
        assert [card["caption"] for card in ask(review, "corrected")["cards"]] == ["by hand"]
        assert (review.report()["overall"]["judged"], review.report()["overall"]["captions"]) == (2, 6)


def test_the_rate_is_of_the_models_present_captions(caption, photos, out, tmp_path):
    def overall():
        report = ray_caption.review(out, serve=False).report()
        return report["overall"]["judged"], report["overall"]["count"], report["owed"]

    with ray_caption.review(out) as review:
        ask(review, "judge", uri=f"{photos}/1.jpg", caption="a cat", verdict="wrong", is_sampled=False)
        assert overall() == (0, 0, 0)  # The doubtful queue is no sample.
        judge(review, 6)
    correct(out, {"1.jpg": "mended"})
    moved = photos.rename(tmp_path / "moved")
    caption(moved, out, moved_from=str(photos))
    assert overall() == (6, 6, 0)
    set_captions(out, {"2.jpg": "captioned again"})
    assert overall()[:2] == (5, 5)


def test_intervals_cover_the_true_rate():
    random = np.random.default_rng(0)
    for captions, wrong, judged in ((100_000, 20_000, 50), (100_000, 3_000, 100), (2_000, 600, 150)):
        found = [
            share(count, judged, captions) for count in random.hypergeometric(wrong, captions - wrong, judged, 2000)
        ]
        assert 0.92 < np.mean([each["low"] <= wrong / captions <= each["high"] for each in found]) < 0.99
    assert (share(0, 10, 10**9)["high"], share(3, 10, 10)["high"]) == (pytest.approx(0.2775, abs=1e-4), 0.3)
    assert share(0, 14, 15)["high"] == 1 / 15


def test_the_suggested_cuts_give_the_wanted_rate():
    random, true_rates = np.random.default_rng(0), {"cut": [], "sure_cut": []}
    everyone = random.uniform(size=20_000)
    is_wrong = random.uniform(size=len(everyone)) > everyone
    for _ in range(100):
        sample = random.choice(len(everyone), 400, replace=False)
        found = error_rates(everyone, everyone[sample], is_wrong[sample], wanted=0.25)
        for name, rates in true_rates.items():
            rates += [is_wrong[everyone >= found[name]["min_confidence"]].mean()] if found[name] else []
    assert sum(band["judged"] for band in found["by_confidence"]) == 400
    cut, sure_cut = map(np.array, true_rates.values())
    assert len(cut) == 100 and len(sure_cut) > 90
    assert cut.mean() == pytest.approx(0.25, abs=0.025) and (sure_cut <= 0.25).mean() >= 0.95
    assert error_rates(everyone, everyone[:9], np.zeros(9, bool), wanted=0.25)["cut"] is None
