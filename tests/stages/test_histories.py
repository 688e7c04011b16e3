"""Random histories of one collection and its output."""

import os
import shutil
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import ray_caption
from ray_caption import RayCaptionError
from ray_caption.images.decoding import decode_image
from tests.support import local
from tests.support.corrections import correct
from tests.support.histories import TIME_LIMIT, Killable, as_the_model_wrote, run_histories
from tests.support.scenes import scene_bytes
from tests.support.shards import write_tar

pytestmark = TIME_LIMIT


class Checksums:
    """In place of the networks: a caption that tells exactly which pixels, and which beam size, it came from."""

    def __init__(self, captioner):
        self.inputs, self.precision_on = captioner.inputs, captioner.precision_on
        self.needs, self.texts = captioner.needs, captioner.texts
        self.beam_size = captioner.decoding.beam_size

    def build(self, device):
        def predict(pixels, uris):
            texts = [f"{zlib.crc32(image.tobytes())} {self.beam_size}" for image in pixels]
            return {"caption": pa.array(texts), "confidence": pa.nulls(len(texts), pa.float32())}

        return predict


class Collection(RuleBasedStateMachine):
    """A few loose photos, many on a mount, and a shard."""

    def __init__(self, model):
        super().__init__()
        self.home = Path(tempfile.mkdtemp()).resolve()
        self.photos, self.out, self.model = self.home / "photos", self.home / "out", model
        (self.photos / "mount").mkdir(parents=True)
        self.scenes, self.safe, self.clock, self.beam_size = {}, set(), 0, 3
        self.shard, self.executor = self.photos / "a.tar", Killable(Checksums)
        self.corrections = {}
        for number in range(20):
            self.put(f"mount/{number}.jpg", number)
        self.whole = write_tar(self.shard, [(f"{n}.jpg", scene_bytes(n)) for n in range(16)]).read_bytes()
        self.scenes |= {f"tar://{n}.jpg::{self.shard}": n for n in range(16)}
        self.run()

    def put(self, name, scene):
        path, self.clock = self.photos / name, self.clock + 1
        path.write_bytes(b"not a photo" if scene is None else scene_bytes(scene))
        os.utime(path, (self.clock, self.clock))
        self.scenes[str(path)] = scene
        self.safe.discard(str(path))

    def run(self, **options):
        options = {"beam_size": self.beam_size, "batch_size": 4, "commit_seconds": 0, "upgrade": True} | options
        return local.caption(self.photos, self.out, self.executor, model=self.model, **options)

    @initialize(unmounted=st.booleans())
    def begin(self, unmounted):
        if unmounted:
            self.no_uri_is_there_twice_and_no_unchanged_photo_has_lost_its_caption()  # It notes what must be kept.
            self.unmount_or_mount()

    @rule(number=st.integers(0, 5), scene=st.none() | st.integers(0, 30))
    def add_change_or_damage_a_photo(self, number, scene):
        self.put(f"{number}.jpg", scene)

    @rule(number=st.integers(0, 5))
    def delete(self, number):
        path = self.photos / f"{number}.jpg"
        path.unlink(missing_ok=True)
        self.scenes.pop(str(path), None)
        self.safe.discard(str(path))

    @rule()
    def unmount_or_mount(self):
        if (self.home / "away").exists():
            (self.home / "away").rename(self.photos / "mount")
        else:
            (self.photos / "mount").rename(self.home / "away")
            (self.photos / "mount").mkdir()

    @rule(start=st.integers(0, 12_000), length=st.sampled_from([0, 3_000, 40_000]))
    def damage_or_mend_the_shard(self, start, length):
        self.shard.write_bytes((self.whole[:start] + bytes(length) + self.whole[start + length :])[: len(self.whole)])
        self.clock += 1
        os.utime(self.shard, (self.clock, self.clock))

    @rule()
    def change_the_decoding(self):
        self.beam_size = 4 - self.beam_size

    @rule(prune=st.booleans(), kill_after=st.none() | st.integers(0, 6), max_bytes=st.sampled_from([10**6, 10]))
    def rerun(self, prune, kill_after, max_bytes):
        self.executor.blocks_left = kill_after
        on_mount = {uri for uri in pd.read_parquet(self.out).uri if "/mount/" in uri}
        # An overwrite that was killed can leave so few rows. `prune` takes up to ten for deleted photos.
        if prune and (self.home / "away").exists() and len(on_mount) <= 10:
            self.safe -= on_mount
        with suppress(KeyboardInterrupt, RayCaptionError):
            self.run(prune=prune, max_bytes=max_bytes)

    @rule()
    def prune(self):
        """A rule of its own, since few reruns both prune and reach their end."""
        self.rerun(prune=True, kill_after=None, max_bytes=10**6)

    @rule(places=st.lists(st.integers(0, 50), min_size=1, max_size=4), undo=st.booleans())
    def correct_or_undo(self, places, undo):
        self.correct(places, undo)

    def correct(self, places, undo=False):
        known, self.clock = sorted(pd.read_parquet(self.out).uri), self.clock + 1
        captions = {known[place % len(known)]: f"Correction {self.clock}" for place in places}
        correct(self.out, captions, undo)
        self.corrections = {uri: text for uri, text in self.corrections.items() if uri not in captions}
        self.corrections |= {} if undo else captions

    @rule(place=st.integers(0, 50), overwrite=st.booleans(), kill_after=st.none() | st.integers(1, 6))
    def correct_while_a_job_runs(self, place, overwrite, kill_after):
        def blocks_with_a_correction(blocks):
            self.correct([place])
            yield from blocks

        self.change_the_decoding()
        self.executor.tamper, self.executor.blocks_left = blocks_with_a_correction, kill_after
        with suppress(KeyboardInterrupt, RayCaptionError):
            self.run(overwrite=overwrite)
        self.executor.tamper = lambda blocks: blocks
        self.safe = set() if overwrite else self.safe

    @invariant()
    def each_correction_is_exported_and_nothing_else_passes_for_one(self):
        ray_caption.export(self.out, dest=self.home / "exported.parquet")
        self.check_corrections(pd.read_parquet(self.home / "exported.parquet"))

    def check_corrections(self, rows):
        by_people = rows[rows.origin != "model"].set_index("uri")
        assert by_people.caption.to_dict() == {
            uri: self.corrections[uri] for uri in rows.uri if uri in self.corrections
        }
        assert not as_the_model_wrote(rows).caption.str.startswith("Correction").any()

    @invariant()
    def no_uri_is_there_twice_and_no_unchanged_photo_has_lost_its_caption(self):
        rows = as_the_model_wrote(pd.read_parquet(self.out))
        assert rows.uri.is_unique
        captioned = set(rows.uri[rows.caption.notna()])
        assert self.safe <= captioned
        current = {row.uri for row in rows.dropna(subset="caption").itertuples() if self.is_right(row.uri, row.caption)}
        self.safe |= {uri for uri in current if self.has_this_version(uri, rows)}

    def is_right(self, uri, caption):
        scene = self.scenes.get(uri)
        return scene is not None and caption.split()[0] == self.checksum(scene)

    def has_this_version(self, uri, rows):
        """A photo that was replaced by an equal one has still changed."""
        if uri.startswith("tar") or "/mount/" in uri:
            return True
        return rows.source_version[rows.uri == uri].item().endswith(f"-{os.stat(uri).st_mtime_ns}")

    def checksum(self, scene):
        return str(zlib.crc32(decode_image(scene_bytes(scene), self.executor.options)))

    def teardown(self):
        """A clean rerun ends with exactly one right row per image."""
        if (self.home / "away").exists():
            self.unmount_or_mount()
        self.damage_or_mend_the_shard(0, 0)
        self.executor.blocks_left = None
        self.run(prune=True, retry_failed=True)
        self.check_corrections(pd.read_parquet(self.out))
        found = as_the_model_wrote(pd.read_parquet(self.out)).set_index("uri").caption.fillna("error")
        wanted = {
            uri: "error" if scene is None else f"{self.checksum(scene)} {self.beam_size}"
            for uri, scene in self.scenes.items()
        }
        assert len(found) == len(wanted) and found.to_dict() == wanted
        shutil.rmtree(self.home)


def test_any_history_loses_nothing(tiny_model):
    run_histories(lambda: Collection(tiny_model), in_ci=12)
