"""A reader's machine: an install with tiny models, the files that the manual names, its buckets and a cluster."""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import boto3
import fsspec
import pandas as pd
import pytest
import yaml
from PIL import Image

import ray_caption
from cluster.local import ray_nodes
from ray_caption.artifacts.backbone_files import fetch_backbone
from tests.manual.commands import SET_UP
from tests.support.chat_server import chat_server
from tests.support.emulators import cloud_environment, emulator
from tests.support.manual import ROOT
from tests.support.names import write_naming_model, write_siglip
from tests.support.scenes import scene_bytes, write_photos
from tests.support.tiny import SIZES, write_backbone
from tests.support.tiny_vlm import write_vlm
from tests.support.warm import warm_python
from tests.support.web_server import web_server

PACKAGE = Path(ray_caption.__file__).parent
BUNDLED = [path.parent.name for path in PACKAGE.glob("bundled/*/model.json")]
DEFAULT_BACKBONE, HUB_MODEL = "timm/resnet50.a1_in1k", "HuggingFaceTB/SmolVLM-256M-Instruct"
BUCKETS = ("photos", "results", "datasets", "rehearsal")

# Other commands have so few photos that they run without Ray, as they would for a reader.
NEEDS_RAY = re.compile(
    r"^ray-caption (topics|train|tune|check|run \S+/)|--dry-run|hf:|openai:|python:|ray\.data|\.train\("
)


class Reader:
    """Types commands into an empty folder, where the files that they name appear as they are needed."""

    def __init__(self, run, stand_ins, cluster, addresses):
        self._run, self.stand_ins, self._cluster, self._addresses = run, stand_ins, cluster, addresses

    def type(self, words, folder):
        words = [self._with_own_addresses(word).replace("$PWD", str(folder)) for word in words]
        if folder != self.stand_ins:
            self.provide(words, folder)
        if words[0] == "python":
            words[2] = f"import ray_caption\n{words[2]}"  # A page imports it once, in its first example.
        return self._run(words, folder, RAY_ADDRESS=self._cluster if NEEDS_RAY.search(" ".join(words)) else "")

    def _with_own_addresses(self, word):
        def own(address):
            if address[0].startswith(("s3://", "gs://")):
                return address[0]  # The environment leads both clients to the tests' own servers.
            assert address[0] in self._addresses, f"No server of the tests' stands in for {address[0]}."
            return self._addresses[address[0]]

        return re.sub(r"\w+://[^\s\"']*", own, word)

    def provide(self, words, folder):
        for name in ("photos", "colour_captioner.py"):  # Job files and `python:` name these too.
            if not (folder / name).exists():
                (folder / name).symlink_to(self.stand_ins / name)
        inputs = re.sub(r" (-o|--output|--dest) \S+", "", " ".join(words))
        for name in set(re.findall(r"(?<=[ \"=])[\w.-]+", inputs)) & set(os.listdir(self.stand_ins)):
            if not (folder / name).exists():
                copy = shutil.copytree if (self.stand_ins / name).is_dir() else shutil.copy
                copy(self.stand_ins / name, folder / name)


@pytest.fixture(scope="module")
def reader(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("reader")
    stand_ins, site = folder / "stand_ins", folder / "site"
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        write_inputs(stand_ins, stack.enter_context(web_server()))
        write_jobs(stand_ins)
        gs_port = stack.enter_context(emulator("gs", folder, os.environ))
        for name, value in (cloud_environment("gs", gs_port) | write_downloads(folder)).items():
            patch.setenv(name, value)
        fill_buckets(gs_port)

        cluster = stack.enter_context(ray_nodes(workers=1))
        dashboard = f"http://{cluster.webui_url}"
        patch.setenv("RAY_API_SERVER_ADDRESS", dashboard)
        chat = stack.enter_context(chat_server())
        addresses = {"http://127.0.0.1:8265": dashboard, "http://127.0.0.1:8000/v1": chat.endpoint}

        shutil.copytree(PACKAGE, site / PACKAGE.name, ignore=shutil.ignore_patterns(*BUNDLED))
        reader = Reader(stack.enter_context(warm_python(site, folder)), stand_ins, cluster.address, addresses)
        for line in SET_UP:
            done = reader.type(["ray-caption", *shlex.split(line)], stand_ins)
            assert done.returncode == 0, f"{line}\n{done.stderr}"
        copy_results(stand_ins, site)
        yield reader


def write_inputs(folder, web):
    captions = {Path(path).name: text for path, text in write_photos(folder / "photos", range(60)).items()}
    for number in (1, 2):
        (folder / f"photos/000{number}.jpg").write_bytes(scene_bytes(number))
    Image.new("RGB", (48, 48), "white").save(folder / "photos/blank.jpg")  # Its caption is doubtful.
    photos = [f"photos/{name}" for name in sorted(os.listdir(folder / "photos"))]
    web.files = {f"/{number}.jpg": scene_bytes(number) for number in range(3)}
    corrections = [f"{caption} at noon" for caption in captions.values()]  # The model has learned the plain ones.
    tables = {
        "captions.csv": {"file_name": captions.keys(), "caption": captions.values()},
        "unusual.csv": {"shot": [f"photos/{name}" for name in captions], "story": captions.values()},
        "corrections.csv": {"file_name": captions.keys(), "caption": corrections},
        "stories.csv": {"shot": [f"photos/{name}" for name in captions], "story": corrections},
        "catalogue.csv": {"file_name": photos[:8], "product": "ball", "language": "French"},
        "tags.csv": {"file_name": photos, "topics": "ball grass"},
        "urls.csv": {"url": [web.url + path for path in web.files]},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(folder / name, index=False)

    (folder / "names.txt").write_text("beach ball\nAcme kite\n")

    flickr = write_photos(folder / "flickr8k/Flicker8k_Dataset", range(100, 140))
    tokens = [f"{Path(path).name}#0\t{text}\n" for path, text in flickr.items()]
    (folder / "flickr8k/Flickr8k.token.txt").write_text("".join(tokens))

    coco = write_photos(folder / "coco/train2017", range(200, 224))
    images = [{"id": number, "file_name": Path(path).name} for number, path in enumerate(coco)]
    annotations = [{"image_id": number, "caption": text} for number, text in enumerate(coco.values())]
    (folder / "coco/annotations").mkdir()
    (folder / "coco/annotations/captions_train2017.json").write_text(
        json.dumps({"images": images, "annotations": annotations})
    )
    shutil.copy(ROOT / "examples/colour_captioner.py", folder)
    shutil.copy(ROOT / "examples/photo_schema.json", folder)


def write_jobs(folder):
    """The repository's job files, with the least training that still goes through each stage."""
    (folder / "jobs").mkdir()
    for path in ROOT.glob("jobs/*.yaml"):
        job = yaml.safe_load(path.read_text())
        if "tune" in job:
            job["tune"]["trials"] = 1
        if job.keys() & {"train", "tune"}:
            job["train"] = (job.get("train") or {}) | {"epochs": 1}
        (folder / "jobs" / path.name).write_text(yaml.safe_dump(job))
    (folder / "JOB.yaml").write_text(yaml.safe_dump({"caption": {"input": "photos", "output": "from-job"}}))
    tiny = {
        "prepare": {"min_count": 1, "val_share": 0.25},
        "topics": {"learning_rate": 0.05},
        "model": SIZES,
        "train": {"learning_rate": 0.02, "batch_size": 4},
        "tune": {"trials": 1, "space": {"model.dropout": {"uniform": [0, 0.1]}}},
        "caption": {"input": "photos", "limit": 7},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(tiny))


def write_downloads(folder):
    """Tiny models under the names of those on the hub. Returns the variables that lead to them."""
    write_backbone(folder / "backbones" / DEFAULT_BACKBONE)
    cached, commit = folder / "hub" / f"models--{HUB_MODEL.replace('/', '--')}", "0" * 40
    write_vlm(cached / "snapshots" / commit, reply="A ball on red.")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    return {"RAY_CAPTION_BACKBONES": str(folder / "backbones"), "HF_HUB_CACHE": str(folder / "hub")}


def fill_buckets(gs_port):
    s3 = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    gs = fsspec.filesystem("gs", token="anon", endpoint_url=f"http://127.0.0.1:{gs_port}")
    for bucket in BUCKETS:
        s3.create_bucket(Bucket=bucket)
    gs.mkdir("photos")
    for number in range(3):
        s3.put_object(Bucket="photos", Key=f"2026/{number}.jpg", Body=scene_bytes(number))
        gs.pipe_file(f"photos/2026/{number}.jpg", scene_bytes(number))


def copy_results(stand_ins, site):
    """One model plays every bundled model and every run, and one output plays the others. `--names` needs another."""
    for name in BUNDLED:
        shutil.copytree(stand_ins / "work/runs/default/model", site / PACKAGE.name / "bundled" / name)
    write_naming_model(stand_ins / "namer", fetch_backbone(str(write_siglip(site.with_name("siglip")))).spec)
    for name in ("a", "b"):
        shutil.copytree(stand_ins / "work/runs/default", stand_ins / "work/runs" / name)
    for name in ("tested", "other-captions", "OUTPUT"):
        shutil.copytree(stand_ins / "captions", stand_ins / name)
