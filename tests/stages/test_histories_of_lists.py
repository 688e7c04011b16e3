"""Random histories of a catalogue: its list, its prompt, its output and its exports."""

import csv
import io
import json
import logging
import os
import shutil
import tarfile
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import ray_caption
from ray_caption import RayCaptionError
from ray_caption.progress import log
from tests.support import local
from tests.support.chat_server import chat_server
from tests.support.corrections import correct
from tests.support.histories import TIME_LIMIT, Killable, as_the_model_wrote, run_histories
from tests.support.scenes import draw_scene, encode

pytestmark = TIME_LIMIT


class Echoes:
    """In place of a server: a caption that tells exactly which photo, and which prompt, it came from."""

    def __init__(self, captioner):
        self.inputs, self.precision_on = captioner.inputs, captioner.precision_on
        self.needs, self.texts = captioner.needs, captioner.texts

    def build(self, device):
        def predict(jpegs, prompts):
            texts = [f"{zlib.crc32(jpeg)} {prompt}" for jpeg, prompt in zip(jpegs, prompts, strict=True)]
            return {"caption": pa.array(texts, pa.string()), "confidence": pa.nulls(len(texts), pa.float32())}

        return predict


SECRET = "b1946ac92492d2347c6235b4d2611184"
CELLS = st.sampled_from(["hat", "scarf", "", " padded", "=1+1", "+33 6 12", "Cotton.\nRed, large", 'a "b" {kind}'])
PLACES = st.integers(0, 5)
FILLED_IN = ("caption", "error_kind", "source_version", "model_id", "kind", "note", "link")


class Catalogue(RuleBasedStateMachine):
    """A shop's list of photos, which a prompt reads, with its exports. All the photos have one size and one time."""

    def __init__(self, endpoint):
        super().__init__()
        self.endpoint = endpoint
        self.home = Path(tempfile.mkdtemp()).resolve()
        self.shop, self.out, self.exports = self.home / "shop", self.home / "out", self.home / "exports"
        self.photos, self.table = self.shop / "photos", self.shop / "list.csv"
        self.photos.mkdir(parents=True)
        self.exports.mkdir()
        self.executor, self.prompt, self.signings = Killable(Echoes), "a {kind}", 0
        self.rows = [{"path": f"photos/{place}.bmp", "kind": "hat", "note": "new"} for place in range(6)]
        self.theirs, self.corrections = {}, {}
        self.logged, self.log_level = logging.StreamHandler(io.StringIO()), log.level
        log.addHandler(self.logged)
        log.setLevel(logging.DEBUG)
        for place in range(6):
            self.replace_a_photo(place, place)
        self.write_own(self.photos / "0.txt", b"A person's words.\n")
        self.sign_again()
        self.run(self.out)
        self.export("webdataset")
        self.write_own(self.exports / "set/000007.tar", b"A person's archive.")

    def write_own(self, path, content):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        self.theirs[path] = content

    def save_list(self):
        link = f"https://shop.invalid/a.pdf?X-Amz-Signature={SECRET}{self.signings}"
        text = io.StringIO()
        writer = csv.DictWriter(text, ["path", "kind", "note", "link"])
        writer.writeheader()
        writer.writerows(row | {"link": link} for row in self.rows)
        self.write_own(self.table, text.getvalue().encode())

    def run(self, output, kill_after=None):
        self.executor.blocks_left = kill_after
        server = {"model": "openai:echo", "endpoint": self.endpoint, "prompt": self.prompt}
        options = {"batch_size": 2, "commit_seconds": 0, "upgrade": True, "prune": True}
        return local.caption(self.table, output, self.executor, **server, **options)

    def photo(self, place):
        return self.shop / self.rows[place]["path"]

    @rule(place=PLACES, scene=st.integers(0, 8))
    def replace_a_photo(self, place, scene):
        self.write_own(self.photos / "new", encode(draw_scene(scene)[0], "BMP"))
        os.utime(self.photos / "new", (1000, 1000))
        self.move(self.photos / "new", self.photo(place))

    def move(self, path, new_path):
        path.rename(new_path)
        self.theirs[new_path] = self.theirs.pop(path)

    @rule(place=PLACES, other=PLACES)
    def swap_two_photos(self, place, other):
        if place != other:
            self.move(self.photo(place), self.photos / "aside")
            self.move(self.photo(other), self.photo(place))
            self.move(self.photos / "aside", self.photo(other))

    @rule(place=PLACES)
    def rename_a_photo(self, place):
        old, row = self.photo(place), self.rows[place]
        row["path"] = f"photos/{place}.bmp" if "renamed" in row["path"] else f"photos/renamed-{place}.bmp"
        self.move(old, self.photo(place))
        self.save_list()

    @rule(keeps_times=st.booleans())
    def restore_the_photos(self, keeps_times):
        shutil.copytree(self.photos, self.home / "copy", copy_function=shutil.copy2 if keeps_times else shutil.copy)
        shutil.rmtree(self.photos)
        (self.home / "copy").rename(self.photos)

    @rule(place=PLACES, column=st.sampled_from(["kind", "note"]), cell=CELLS)
    def edit_a_cell(self, place, column, cell):
        self.rows[place][column] = cell
        self.save_list()

    @rule()
    def sign_again(self):
        self.signings += 1
        self.save_list()

    @rule(prompt=st.sampled_from(["a {kind}", "a {note}", "the {kind} of {link}", "a photo"]))
    def edit_the_prompt(self, prompt):
        self.prompt = prompt

    @rule(kill_after=st.none() | st.integers(0, 2))
    def rerun(self, kill_after):
        with suppress(KeyboardInterrupt):
            self.run(self.out, kill_after)

    @rule(place=PLACES, cell=CELLS)
    def correct(self, place, cell):
        """Of the photo as it was captioned, so the output is brought up to date first."""
        self.rerun(kill_after=None)
        photo, caption = str(self.photo(place)), f"{len(self.corrections)} {cell} by hand"
        if correct(self.out, {photo: caption}).corrected:
            self.corrections[photo] = caption, self.photo(place).read_bytes()

    @rule(format=st.sampled_from(["sidecar", "xmp", "webdataset", "jsonl"]))
    def export(self, format):
        """Perhaps from an output that is out of date, which an export may refuse."""
        dest = {"webdataset": self.exports / "set", "jsonl": self.exports / "rows.jsonl"}.get(format)
        try:
            ray_caption.export(self.out, format, dest)
        except RayCaptionError as error:
            log.error("%s", error)

    @rule()
    def join(self):
        """The user's cells come back as they are, with their signatures. So this file is not searched for them."""
        ray_caption.export(self.out, "csv", self.home / "joined.csv", join=self.table)
        joined, own = (read_csv(path) for path in (self.home / "joined.csv", self.table))
        assert [{name: row[name] for name in own[0]} for row in joined] == own

    @invariant()
    def nothing_of_the_users_has_changed(self):
        assert {path: path.read_bytes() for path in self.theirs} == self.theirs

    @invariant()
    def the_secret_is_nowhere_else(self):
        assert SECRET not in self.logged.stream.getvalue()
        for path in (path for folder in (self.out, self.exports, self.photos) for path in folder.rglob("*")):
            if path.is_file():
                unpacked = repr(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else ""
                assert SECRET.encode() not in path.read_bytes() and SECRET not in unpacked, path

    def teardown(self):
        """A clean rerun, and its exports, give what a fresh run on today's inputs gives."""
        try:
            self.run(self.out)
            assert self.run(self.out).planned == 0
            self.run(self.home / "fresh")
            found, fresh = (pd.read_parquet(each).set_index("uri") for each in (self.out, self.home / "fresh"))
            by_model = as_the_model_wrote(found)
            pd.testing.assert_frame_equal(*(rows[list(FILLED_IN)].sort_index() for rows in (by_model, fresh)))
            for uri in self.corrections.keys() & set(found.index):
                fresh.loc[uri, "caption"], content = self.corrections[uri]
                assert found.photo_changed[uri] == (Path(uri).read_bytes() != content)
            assert found.caption.to_dict() == fresh.caption.to_dict()
            photos = list(map(self.photo, range(6)))
            wanted = [fresh.caption[str(photo)] for photo in photos]
            self.join()
            assert [row["caption"] for row in read_csv(self.home / "joined.csv")] == wanted
            for format in ("sidecar", "webdataset"):
                self.export(format)
            for photo, caption in zip(photos, wanted, strict=True):
                if photo.with_suffix(".txt") not in self.theirs:
                    assert photo.with_suffix(".txt").read_text().split() == caption.split()
            assert self.in_the_training_set() == dict(zip(map(str, photos), map(str.split, wanted), strict=True))
            self.nothing_of_the_users_has_changed()
            self.the_secret_is_nowhere_else()
        finally:
            log.removeHandler(self.logged)
            log.setLevel(self.log_level)
            shutil.rmtree(self.home)

    def in_the_training_set(self):
        records = []
        for path in set((self.exports / "set").glob("*.tar")) - self.theirs.keys():
            with tarfile.open(path) as shard:
                records += [json.load(shard.extractfile(name)) for name in shard.getnames() if name.endswith(".json")]
        return {record["source"]: record["caption"].split() for record in records}


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_any_history_of_a_catalogue_ends_as_a_fresh_run_would():
    with chat_server() as server:
        run_histories(lambda: Catalogue(server.endpoint), in_ci=4)
