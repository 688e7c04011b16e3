"""Every kind of remote source goes through the same resume, change and outage."""

import os
import secrets
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import pandas as pd
import pytest

import ray_caption
from ray_caption import InputError, TemporaryError
from ray_caption.sources import downloads
from ray_caption.sources.uris import image_name
from ray_caption.storage import files, fsspec_stores, s3
from tests.support.emulators import HAS_AZURITE, cloud_environment, emulator
from tests.support.proxy import proxy
from tests.support.scenes import scene_bytes, write_photos
from tests.support.shards import write_tar
from tests.support.web_server import web_server


@pytest.fixture(scope="module")
def gs_port(tmp_path_factory):
    with emulator("gs", tmp_path_factory.mktemp("gs"), os.environ) as port:
        yield port


@pytest.fixture(scope="module")
def az_port(tmp_path_factory):
    if not HAS_AZURITE:
        pytest.skip("Azurite is not on the PATH")
    with emulator("az", tmp_path_factory.mktemp("az"), os.environ) as port:
        yield port


@contextmanager
def cloud(scheme, request, monkeypatch, refuse):
    async def no_pause(*arguments):
        pass

    with proxy(request.getfixturevalue(f"{scheme}_port"), refuse=refuse) as port:
        for name, value in cloud_environment(scheme, port).items():
            monkeypatch.setenv(name, value)
        if scheme == "gs":
            monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)
        else:
            monkeypatch.setattr("azure.storage.blob._shared.policies_async.AsyncStorageRetryPolicy.sleep", no_pause)
        fsspec_stores.client.cache_clear()
        client, bucket = fsspec_stores.client(scheme), f"bucket-{secrets.token_hex(4)}"
        client.mkdir(bucket)

        def put(name, data):
            if scheme == "gs":
                return client.pipe_file(f"{bucket}/photos/{name}", data)
            from azure.storage.blob import BlobServiceClient

            service = BlobServiceClient.from_connection_string(os.environ["AZURE_STORAGE_CONNECTION_STRING"])
            return service.get_blob_client(bucket, f"photos/{name}").upload_blob(data, overwrite=True)

        yield f"{scheme}://{bucket}/photos", put, lambda name: client.rm_file(f"{bucket}/photos/{name}")
        fsspec_stores.client.cache_clear()


@contextmanager
def on_s3(kind, request, monkeypatch, refuse, tmp_path):
    bucket, members = request.getfixturevalue("bucket"), {}

    def put_member(name, data):
        members[name] = data
        with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for each, content in members.items():
                if content:
                    archive.writestr(each, content)
        files.write_bytes(f"{bucket}/a.zip", (tmp_path / "a.zip").read_bytes())

    with proxy(request.getfixturevalue("s3_server").port, refuse=refuse) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(
            "ray_caption.storage.filesystem._BUFFER_BYTES", 512
        )  # Or one read would fetch the whole zip.
        s3.client.cache_clear()
        if kind == "zip":
            yield f"{bucket}/a.zip", put_member, lambda name: put_member(name, None)
        else:
            folder = f"{bucket}/photos"
            yield (
                folder,
                lambda name, data: files.write_bytes(f"{folder}/{name}", data),
                lambda name: files.delete(f"{folder}/{name}"),
            )
        s3.client.cache_clear()


@contextmanager
def on_the_web(monkeypatch, refuse, tmp_path):
    monkeypatch.setattr(downloads, "_FIRST_PAUSE_SECONDS", 0)
    with web_server() as server:
        server.script = lambda request: refuse("GET", request.path) and (503, {}, b"")

        def put(name, data):
            server.files[f"/{quote(name)}"] = data
            (tmp_path / "urls.txt").write_text(
                "".join(f"{server.url}{path}\n" for path, data in server.files.items() if data)
            )

        yield tmp_path / "urls.txt", put, lambda name: put(name, None)


@pytest.fixture(params=["s3", "zip", "url", "gs", "az"])
def source(request, monkeypatch, tmp_path):
    """Has the `input`, and can `put` and `delete` photos. While it `is_down`, every request gets status 503."""
    state = SimpleNamespace(is_down=False, settings={})

    def refuse(method, path):
        return (503, "SlowDown") if state.is_down else None

    if request.param == "url":
        state.settings = {"allow_private_urls": True, "check_changes": True}
        opened = on_the_web(monkeypatch, refuse, tmp_path)
    elif request.param in ("gs", "az"):
        opened = cloud(request.param, request, monkeypatch, refuse)
    else:
        opened = on_s3(request.param, request, monkeypatch, refuse, tmp_path)
    with opened as (state.input, state.put, state.delete):
        for number in range(12):
            state.put(f"{number}.jpg", scene_bytes(number))
        yield state


@pytest.fixture
def run(caption, source, tmp_path):
    return lambda **settings: caption(
        source.input, tmp_path / "out", batch_size=4, reads_in_flight=1, **source.settings, **settings
    )


@pytest.fixture
def expected(caption, tmp_path):
    """The score of each scene as a local file, by its name."""
    write_photos(tmp_path / "plain", range(12))
    caption(tmp_path / "plain", tmp_path / "plain-out")
    return scores(tmp_path / "plain-out")


def scores(output):
    rows = pd.read_parquet(output)
    assert rows.uri.is_unique
    return dict(zip(map(image_name, rows.uri), rows.score, strict=True))


def test_a_stopped_run_resumes(run, expected, executor, tmp_path):
    def stop_after_one_block(blocks):
        yield next(blocks)
        raise KeyboardInterrupt

    executor.tamper = stop_after_one_block
    with pytest.raises(KeyboardInterrupt):
        run()
    executor.tamper = lambda blocks: blocks
    assert run().succeeded == 8
    assert scores(tmp_path / "out") == pytest.approx(expected, abs=1e-4)
    assert run().planned == 0


def test_new_changed_and_vanished_photos(run, source, expected, tmp_path):
    run()
    odd = "in side/a+b #1%20?é.jpg"
    source.put("0.jpg", scene_bytes(7))
    source.put(odd, scene_bytes(8))
    source.delete("1.jpg")
    again = run(prune=True)
    assert (again.planned, again.succeeded, again.pruned) == (2, 2, 1)
    expected |= {"0.jpg": expected["7.jpg"], files.name(odd): expected["8.jpg"]}
    del expected["1.jpg"]
    assert scores(tmp_path / "out") == pytest.approx(expected, abs=1e-4)


def test_an_outage_marks_nothing_as_bad(run, source, expected, executor, tmp_path):
    def outage_after_one_block(blocks):
        yield next(blocks)
        source.is_down = True
        yield from blocks

    executor.tamper = outage_after_one_block
    with pytest.raises(TemporaryError, match="8 of the requests failed"):
        run()
    assert not ray_caption.status(tmp_path / "out")["complete"]
    executor.tamper, source.is_down = lambda blocks: blocks, False
    assert run().succeeded == 8
    assert scores(tmp_path / "out") == pytest.approx(expected, abs=1e-4)
    assert ray_caption.status(tmp_path / "out")["complete"]


@pytest.mark.parametrize("source", ["gs", "az"], indirect=True)
def test_shards_lists_and_globs_in_a_cloud(caption, source, expected, tmp_path):
    source.put("more/a.tar", write_tar(tmp_path / "a.tar", [("3.jpg", scene_bytes(3))]).read_bytes())
    source.put("list.csv", b"id,path\n1,1.jpg\n2,gone.jpg\n")
    run = caption([f"{source.input}/*/*.tar", f"{source.input}/list.csv"], tmp_path / "out")
    assert (run.succeeded, run.failures) == (2, {"missing": 1})
    assert scores(tmp_path / "out")["3.jpg"] == pytest.approx(expected["3.jpg"], abs=1e-4)


@pytest.mark.parametrize("folder", ["gs://bucket/a", "az://container/a", "https://host.invalid/a?sig=secret"])
def test_what_cannot_be_written_to_is_refused_before_the_start(caption, executor, tmp_path, folder):
    write_photos(tmp_path / "photos", [0])
    caption(tmp_path / "photos", tmp_path / "out")
    (tmp_path / "job.yaml").write_text(f"workdir: {folder}\nextract:\n")
    for call in (
        lambda: caption(tmp_path / "photos", folder),
        lambda: ray_caption.prepare(tmp_path / "photos", folder),
        lambda: ray_caption.export(tmp_path / "out", "csv", folder),
        lambda: ray_caption.run(tmp_path / "job.yaml"),
    ):
        with pytest.raises(InputError, match=r"^Nothing can be written to \w+://\. Use s3://, a local folder"):
            call()


def test_reading_a_photo_on_gs_lists_nothing(request, monkeypatch):
    asked = []
    with cloud("gs", request, monkeypatch, lambda method, path: asked.append(path)) as (folder, put, _):
        put("a.jpg", b"photo")
        asked.clear()
        assert files.read(f"{folder}/a.jpg")[0] == b"photo"
        assert files.stat(f"{folder}/gone.jpg") is None
    assert asked and not [path for path in asked if "prefix=" in path]
