"""Feeds mutated files to the readers that we wrote. Only our own errors may come out, and quickly.

python -m tests.support.fuzzing --seconds 120
"""

import argparse
import copy
import functools
import gzip
import itertools
import json
import logging
import random
import resource
import signal
import tempfile
import time
import zipfile
from pathlib import Path

from lxml import etree

from ray_caption.captioners.own_names import read_names
from ray_caption.config.job_file import load_job
from ray_caption.datasets.annotations import read_datasets
from ray_caption.datasets.topic_files import read_topics, read_word_list
from ray_caption.errors import RayCaptionError
from ray_caption.exports.xmp import merge_xmp
from ray_caption.sources.containers.index import index_container
from ray_caption.sources.containers.zips import read_zip_members, zip_members
from ray_caption.sources.finding import find_sources
from ray_caption.sources.lists import read_list
from ray_caption.sources.urls import safe_message
from tests.support.shards import DEFLATE64, write_tar, zip_bytes

PIECES = [
    *(b"\0", b'"', b"\n", b"\r", b",", b"\t", b"\xff", b"\xc3\xa9", b"\\", b"\\ud800", b"null", b"1e999", b"-1"),
    *(b"[]", b"{}", b"[" * 2000, b"true", b"9" * 5000, b"&a ", b"*a", b"!!binary ", b"? ", b"tar://", b"s3://", b"~x/"),
]
VALUES = [None, True, 1.5, float("inf"), "", "\ud800", "a.jpg", [], [None], [[]], {}, {"a": 1}, "['a', {}]"]
ROW = {"image": "a.jpg", "caption": ["a dog"], "split": "train"}
JSON_SAMPLES = [
    {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "a dog"}]},
    {"dataset": "x", "images": [{"filename": "a.jpg", "split": "val", "sentences": [{"raw": "a", "tokens": ["a"]}]}]},
    [{"image": "a.jpg", "conversations": [{"from": "gpt", "value": "a dog"}]}],
    [{"data": {"i": "a.jpg"}, "annotations": [{"result": [{"type": "textarea", "value": {"text": ["a"]}}]}]}],
    [{"images": ["a.jpg"], "messages": [{"role": "assistant", "content": "a dog"}]}, {"messages": []}],
    [{"messages": [{"role": "user", "content": [{"image": "a.jpg"}]}, {"role": "gpt", "content": [{"text": "a"}]}]}],
    {"a.jpg": ["a dog"]},
    {"data": [ROW]},
]
CSV = b'Title\nimage,caption,split\na.jpg,"a ""wet"" dog,\nrunning",train\nb.jpg,"[\'a\', \'b\']",val\n'
JOB = b"workdir: w\ntrain: &t\n  epochs: 3\n  betas: [0.9, 0.99]\ntune:\n  space:\n    model.gate: {grid: [a, 1]}\n"


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 1, 1, 5, 600])] = chance.choice([*PIECES, b"", chance.randbytes(1), data[:at]])
    return bytes(data)


def reshaped(value, chance):
    if chance.random() < 0.1:
        return chance.choice(VALUES)
    if isinstance(value, dict):
        return {key: reshaped(inner, chance) for key, inner in value.items() if chance.random() > 0.05}
    return [reshaped(inner, chance) for inner in value] if isinstance(value, list) else value


def mutated_tar(folder, chance):
    """Headers are changed and their checksums put right, or nearly every case would end at the checksum."""
    members = [("0.jpg", b"x" * 700), ("0.txt", b"a dog"), ("é" * 80 + ".jpg", b"y"), ("1.json", b'{"caption": "a"}')]
    data = bytearray(write_tar(folder / "seed.tar", members).read_bytes())
    start = chance.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    at, piece = chance.choice([(124, b"7" * 11), (124, b"\xff" * 12), (156, bytes([chance.choice(b"125LKSxg")]))])
    for place, new in [(at, piece), (chance.randrange(900), chance.choice(PIECES)[:20])][chance.randrange(2) :]:
        data[start + place : start + place + len(new)] = new
    data[start + 148 : start + 156] = b" " * 8
    data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])
    return mutated(data, chance) if chance.random() < 0.3 else bytes(data)


def tar_case(folder, chance):
    return "a.tar", mutated_tar(folder, chance), lambda path: (index_container(path, 10**6), read_datasets(path))


def list_case(folder, chance):
    seeds = {
        "a.csv": CSV,
        "b.csv": b'"bucket","a+b.jpg","1"\n' * 2,
        "a.txt": b"a.jpg\ntar://m.jpg::s.tar\nfile:///%FF\n",
        "a.tsv": b'"Noon", by X\thttp://a.invalid/0.jpg\na dog\thttp://a.invalid/1\n',
        "shop.csv": b'SKU,Images\n1,"http://a.invalid/0.jpg, http://a.invalid/1.jpg"\n2,"[\'a.jpg\']"\n3,a.jpg|b.jpg\n',
        "a.jsonl": "\n".join(json.dumps(reshaped(ROW, chance)) for _ in range(3)).encode(),
        "a.csv.gz": gzip.compress(CSV, mtime=0),
    }
    name = chance.choice(list(seeds))
    data = seeds[name] if "json" in name and chance.random() < 0.7 else mutated(seeds[name], chance)
    return name, data, lambda path: (find_sources(path), list(read_list(path)))


def zip_case(folder, chance):
    names = [b"0.jpg", "é.jpg".encode(), "море.jpg".encode("cp866"), b"a.zip"]
    data = bytearray(
        zip_bytes(dict.fromkeys(names, b"photo" * 40), chance.choice([0, zipfile.ZIP_DEFLATED, DEFLATE64]))
    )
    for _ in range(chance.randint(1, 4)):  # In place, or the directory would nearly always be lost.
        data[chance.randrange(len(data))] = chance.choice([0, 255, chance.randrange(256)])

    def read(path):
        index_container(path, 10**6).to_table()
        return list(read_zip_members(path, [member.name for member in zip_members(path)], 10**6))

    return "a.zip", bytes(data), read


def annotation_case(folder, chance):
    seeds = {
        "a.csv": CSV,
        "a.txt": b"a.jpg#0\ta dog\nb.jpg#1\ta cat\n",
        "a.json": json.dumps(reshaped(chance.choice(JSON_SAMPLES), chance)).encode(),
        "a.jsonl": "\n".join(json.dumps(reshaped(ROW, chance)) for _ in range(2)).encode(),
    }
    name = chance.choice([*seeds, "a.json"])
    return (
        name,
        seeds[name] if "json" in name and chance.random() < 0.7 else mutated(seeds[name], chance),
        read_datasets,
    )


def job_case(folder, chance):
    return "job.yaml", mutated(JOB, chance), lambda path: load_job(path, {"train.seed": 1})


def words_case(folder, chance):
    name, seed, read = chance.choice(
        [
            ("names.txt", "Rex\nmonarch butterfly\ncafé\n".encode(), read_names),
            ("words.txt", b"dog, cat # pets\nball\n", read_word_list),
            ("topics.csv", b'file,topics\na.jpg,"dog, ball"\nb.jpg,cat\n', read_topics),
        ]
    )
    return name, mutated(seed, chance), read


def xmp_case(folder, chance):
    """Half of the cases are well-formed, with some elements moved, renamed or emptied."""
    data, _ = merge_xmp(b"", "a dog", ["dog", "ball"], overwrite=False)
    root = etree.fromstring(data)
    for _ in range(chance.randint(1, 4)):
        element, other = chance.choices(list(root.iter(etree.Element)), k=2)
        chance.choice(
            [
                functools.partial(other.append, copy.deepcopy(element)),
                functools.partial(other.insert, 0, etree.Comment("a note")),
                functools.partial(other.set, element.tag, "a dog"),
                functools.partial(setattr, other, "tag", element.tag),
                functools.partial(setattr, other, "text", "Granny"),
                other.clear,
            ]
        )()

    def read(path):
        for caption, keywords, overwrite in [("a cat", ["cat"], False), ("a cat", [], True), (None, [], False)]:
            if merge_xmp(Path(path).read_bytes(), caption, keywords, overwrite)[1] == "unreadable":
                raise RayCaptionError("It is left alone.")

    return "a.xmp", mutated(data, chance) if chance.random() < 0.5 else etree.tostring(root), read


def link_case(folder, chance):
    seed = b"https://me:pw@a.invalid/1/a.jpg;jsessionid=1?w=1&token=abcdefgh&u=https%3A%2F%2Fb.invalid%3Fsig%3D1#x\n"

    def read(path):
        list(read_list(path))
        safe_message(Path(path).read_text(errors="replace"))

    return "urls.txt", mutated(seed * 2, chance), read


READERS = {
    "tar": tar_case,
    "zip": zip_case,
    "lists": list_case,
    "links": link_case,
    "annotations": annotation_case,
    "job files": job_case,
    "names and topics": words_case,
    "sidecars": xmp_case,
}


def try_case(reader, folder, seed):
    """Returns whether the file was read. Anything but one of our errors is raised, with the seed."""
    name, data, read = READERS[reader](folder, random.Random(seed))
    (folder / name).write_bytes(data)
    try:
        read(str(folder / name))
    except RayCaptionError:
        return False
    except Exception as error:
        error.add_note(f"{reader}, seed {seed}: {data[:300]!r}")
        raise
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="of processor time, for each reader")
    seconds = parser.parse_args().seconds
    logging.disable()
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        for reader in READERS:
            deadline, read = time.process_time() + seconds, 0
            for seed in itertools.count():
                signal.setitimer(signal.ITIMER_PROF, 5)
                read += try_case(reader, Path(scratch), seed)
                if time.process_time() > deadline:
                    break
            print(f"{reader}: {seed + 1:,} files, of which {read:,} were read and the rest refused")
    signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
