"""S3 for input and output, against a real server."""

import io
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ray_caption
from ray_caption import InputError, RayCaptionError, TemporaryError
from ray_caption.storage import files, lock, s3, tables
from ray_caption.storage.tables import read_parquet, read_schema, write_parquet
from tests.support import local
from tests.support.proxy import proxy
from tests.support.s3_server import HAS_MINIO, KEY, SECRET, free_port
from tests.support.scenes import scene_bytes, write_dataset
from tests.support.shards import write_tar
from tests.support.tiny import SIZES

needs_minio = pytest.mark.skipif(not HAS_MINIO, reason="moto checks no keys, and forgets its data when it stops")


def upload(folder, numbers):
    uris = [f"{folder}/{number}.jpg" for number in numbers]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(files.write_bytes, uris, map(scene_bytes, numbers)))
    return uris


def rows(output):
    parts = [name for name in files.list_names(output) if not name.startswith("_")]
    # One request a part, as a running job may replace it between two.
    return pd.concat(pd.read_parquet(io.BytesIO(files.read_bytes(f"{output}/{name}"))) for name in parts)


@pytest.fixture
def aws(monkeypatch):
    """Changes the AWS settings of this process."""

    def change(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
        s3.client.cache_clear()

    yield change
    s3.client.cache_clear()


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 3)


@pytest.mark.slow
def test_s3_to_s3_with_more_than_a_page_of_keys(ray_cluster, bucket, tiny_model):
    uris = upload(f"{bucket}/photos", range(1100))
    uris += upload(f"{bucket}/photos/a b+#%20?é", [0])
    upload(f"{bucket}/photos2", [0])
    for path in tiny_model.iterdir():
        files.write_bytes(f"{bucket}/model/{path.name}", path.read_bytes())
    ray_caption.caption(f"{bucket}/photos/", f"{bucket}/out", model=f"{bucket}/model")
    table = rows(f"{bucket}/out")
    assert sorted(table.uri) == sorted(uris)
    assert table.error.isna().all()

    files.write_bytes(uris[0], scene_bytes(7))
    files.delete(uris[1])
    run = ray_caption.caption(f"{bucket}/photos", f"{bucket}/out", prune=True)
    assert (run.succeeded, run.pruned, len(rows(f"{bucket}/out"))) == (1, 1, 1100)
    assert ray_caption.export(f"{bucket}/out", "csv", f"{bucket}/out.csv") == 1100
    assert ray_caption.status(f"{bucket}/out")["state"] == "finished"
    assert not any(SECRET.encode() in files.read_bytes(info.path) for info in files.walk(f"{bucket}/out"))


@needs_minio
@pytest.mark.slow
def test_the_server_goes_away_and_comes_back_mid_job(ray_cluster, bucket, s3_server, tiny_model):
    uris, output, written_at_outage = upload(f"{bucket}/photos", range(800)), f"{bucket}/out", []

    def outage():
        for _ in range(2000):
            if any(name.startswith("part-") for name in files.list_names(output)):
                written_at_outage.append(len(rows(output)))
                s3_server.kill()
                time.sleep(2)
                s3_server.start()
                return
            time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(outage)
        settings = {"batch_size": 8, "commit_seconds": 0, "reads_in_flight": 1, "workers": 1}
        ray_caption.caption(f"{bucket}/photos", output, model=tiny_model, **settings)
        done.result()
    assert 0 < written_at_outage[0] < 800
    assert sorted(rows(output).uri) == sorted(uris)
    assert rows(output).error.isna().all()


@needs_minio
def test_reads_that_fail_in_a_long_outage_are_done_by_the_next_run(caption, executor, bucket, s3_server, aws, tmp_path):
    uris = upload(f"{bucket}/photos", range(30))
    aws(AWS_MAX_ATTEMPTS="1")

    def outage_after_one_block(blocks):
        yield next(blocks)
        s3_server.kill()
        try:
            yield from blocks
        finally:
            s3_server.start()

    executor.tamper = outage_after_one_block
    with pytest.raises(TemporaryError, match="20 of the requests failed"):
        caption(f"{bucket}/photos", tmp_path, batch_size=10, reads_in_flight=1)
    executor.tamper = lambda blocks: blocks
    assert caption(f"{bucket}/photos", tmp_path).succeeded == 20
    assert sorted(pd.read_parquet(tmp_path).dropna(subset="caption").uri) == sorted(uris)


def test_each_of_many_requests_waits_about_a_minute_for_a_server_that_is_away(aws, monkeypatch):
    waits = []
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=waits.append))
    aws(AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}")
    for number in range(50):
        with pytest.raises(ConnectionError, match="cannot be reached"):
            files.read_bytes(f"s3://bucket/{number}.jpg")
    assert 40 < sum(waits) / 50 < 90


def test_throttling_is_ridden_out_and_a_refusal_is_recorded(caption, bucket, s3_server, aws, tmp_path):
    upload(f"{bucket}/photos", range(4))
    answers = {"1.jpg": [(503, "SlowDown"), (500, "InternalError")], "2.jpg": [(403, "AccessDenied")]}

    def refuse(method, path):
        waiting = answers.get(files.name(path))
        return waiting.pop() if waiting else None

    with proxy(s3_server.port, refuse=refuse) as port:
        aws(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
        run = caption(f"{bucket}/photos", tmp_path)
    assert (run.succeeded, run.failures, answers["1.jpg"]) == (3, {"denied": 1}, [])


def test_many_reads_are_in_flight(caption, bucket, s3_server, aws, tmp_path):
    upload(f"{bucket}/photos", range(16))
    everyone = threading.Barrier(16, timeout=30)

    def wait_for_the_others(method, path):
        if path.endswith(".jpg"):
            everyone.wait()

    with proxy(s3_server.port, refuse=wait_for_the_others) as port:
        aws(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_MAX_ATTEMPTS="1")
        assert caption(f"{bucket}/photos", tmp_path).succeeded == 16


def test_shards_lists_and_globs_on_s3(caption, bucket, tmp_path):
    shard = write_tar(tmp_path / "a.tar", [(f"{n}.jpg", scene_bytes(n)) for n in range(3)])
    files.write_bytes(f"{bucket}/shards/a.tar", shard.read_bytes())
    expected = [f"tar://{n}.jpg::{bucket}/shards/a.tar" for n in range(3)] + upload(f"{bucket}/photos", [1, 2])
    files.write_bytes(f"{bucket}/list.csv", f"id,uri\n1,./other/../photos/1.jpg\n2,{bucket}/photos/2.jpg\n".encode())
    caption([f"{bucket}/sh*/*.tar", f"{bucket}/list.csv"], f"{bucket}/out")
    assert sorted(rows(f"{bucket}/out").dropna(subset="caption").uri) == sorted(expected)


@pytest.mark.parametrize("read", [read_parquet, lambda path: read_schema(path).empty_table()], ids=["rows", "schema"])
def test_a_part_replaced_while_it_is_read_is_read_again(bucket, s3_server, aws, read, monkeypatch):
    monkeypatch.setattr(tables, "_MAX_SEALED_BYTES", 0)  # A small part is read in one request.
    write_parquet(f"{bucket}/part", pa.table({"old": ["a"] * 9}))
    direct, requests = s3.client(), []
    new = pa.BufferOutputStream()
    pq.write_table(pa.table({"new": ["b"]}), new)

    def replace_after_the_first_look(method, path):
        requests.append(method)
        if requests[-2:] == ["HEAD", "GET"] and requests.count("HEAD") == 1:
            direct.put_object(Bucket=bucket.removeprefix("s3://"), Key="part", Body=new.getvalue().to_pybytes())

    with proxy(s3_server.port, refuse=replace_after_the_first_look) as port:
        aws(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
        assert read(f"{bucket}/part").column_names == ["new"]


@needs_minio
def test_a_profile_supplies_the_keys(bucket, aws, tmp_path):
    (tmp_path / "credentials").write_text(f"[lab]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    aws(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    with pytest.raises(PermissionError, match="No AWS credentials"):
        files.stat(f"{bucket}/a")
    aws(AWS_SHARED_CREDENTIALS_FILE=str(tmp_path / "credentials"), AWS_PROFILE="lab")
    assert files.read_bytes(upload(bucket, [0])[0]) == scene_bytes(0)


@needs_minio
def test_a_public_bucket_needs_no_keys(caption, bucket, aws, tmp_path):
    upload(f"{bucket}/photos", range(2))
    name = bucket.removeprefix("s3://")
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    rule["Resource"] = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
    s3.client().put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    aws(AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert caption(f"{bucket}/photos", tmp_path).succeeded == 2


def test_a_requester_pays_bucket_needs_consent(caption, bucket, s3_server, aws, tmp_path):
    upload(f"{bucket}/photos", range(2))
    with proxy(s3_server.port, required_header="x-amz-request-payer") as port:
        aws(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
        with pytest.raises(PermissionError, match="AWS_REQUEST_PAYER=requester"):
            caption(f"{bucket}/photos", tmp_path)
        aws(AWS_REQUEST_PAYER="requester")
        assert caption(f"{bucket}/photos", tmp_path).succeeded == 2


def test_a_missing_bucket_gets_a_plain_message(cli, bucket, tmp_path):
    for arguments in (
        ["s3://no-such-bucket/a", "-o", tmp_path],
        [upload(bucket, [0])[0], "-o", "s3://no-such-bucket/a"],
    ):
        result = cli("caption", *arguments)
        assert (result.returncode, result.stderr) == (2, "error: The bucket no-such-bucket does not exist.\n")


@needs_minio
def test_a_refused_key_gets_a_plain_message(cli, bucket, tmp_path):
    result = cli("caption", f"{bucket}/a", "-o", tmp_path, "--verbose", AWS_SECRET_ACCESS_KEY="wrong-secret")
    assert result.returncode == 2
    assert "check your AWS credentials" in result.stderr
    assert "wrong-secret" not in result.stderr


def test_a_living_lease_keeps_others_out(bucket, short_leases):
    with lock.hold(f"{bucket}/out"):
        assert lock.is_held(f"{bucket}/out")
        with pytest.raises(InputError, match="Another job"), lock.hold(f"{bucket}/out"):
            pass
    assert not lock.is_held(f"{bucket}/out")


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_killed_job_blocks_nobody(bucket, short_leases, tmp_path, on_s3):
    folder = f"{bucket}/out" if on_s3 else str(tmp_path)
    script = f"import os; from ray_caption.storage import lock\nwith lock.hold({folder!r}): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script], env=os.environ).returncode == -9
    assert files.stat(f"{folder}/_lock")
    with lock.hold(folder) as confirm:
        confirm()
        assert lock.is_held(folder)


def test_a_job_that_lost_its_lease_writes_nothing_more(caption, executor, bucket):
    upload(f"{bucket}/photos", range(8))

    def taken_over(blocks):
        yield next(blocks)
        files.write_bytes(f"{bucket}/out/_lock", b'{"owner": 1, "renewed": 0}')
        yield from blocks

    executor.tamper = taken_over
    with pytest.raises(RayCaptionError, match="took over"):
        caption(f"{bucket}/photos", f"{bucket}/out", batch_size=4, commit_seconds=0)
    assert len(rows(f"{bucket}/out")) == 4
    assert files.stat(f"{bucket}/out/_lock")


@pytest.mark.parametrize("content", [b"", b"[1]", b"{}"])
def test_a_lock_that_is_no_lease_is_taken_over(bucket, content, monkeypatch):
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0.1)
    files.write_bytes(f"{bucket}/out/_lock", content)
    assert not lock.is_held(f"{bucket}/out")
    with lock.hold(f"{bucket}/out") as confirm:
        confirm()


def test_a_run_that_lost_its_lease_stops_after_the_epoch(bucket, tiny_model, tmp_path):
    ray_caption.prepare(write_dataset(tmp_path / "data", 8, 2), f"{bucket}/work", min_count=1)
    local.extract(f"{bucket}/work", model=tiny_model)
    steps = []

    def take_over(step, _):
        steps.append(step)
        files.write_bytes(f"{bucket}/work/runs/default/_lock", b'{"owner": 1, "renewed": 0}')

    with pytest.raises(RayCaptionError, match="took over"):
        local.train(f"{bucket}/work", local.Watched(take_over), SIZES, epochs=3)
    assert steps == [1]


@pytest.mark.parametrize("depth", [None, 1])
def test_a_listing_side_by_side_finds_each_key_once(bucket, monkeypatch, depth):
    folders = ["0", "a", "a-b", "a/b", "a0", "b c", "b+c", "z", "é", *(f"many{n}" for n in range(20))]
    keys = [f"top/{folder}/{n}.jpg" for folder in folders for n in range(4)] + ["top/m.jpg", "top/~.jpg", "topless.jpg"]
    for key in keys:
        files.write_bytes(f"{bucket}/{key}", b"")
    pages, starts = s3._pages, []

    def small_pages(folder, **options):
        starts.append(options.get("StartAfter"))
        return pages(folder, **options, **({} if "Delimiter" in options else {"PaginationConfig": {"PageSize": 3}}))

    monkeypatch.setattr(s3, "_pages", small_pages)
    for folder in (bucket, f"{bucket}/top"):
        assert sorted(s3.walk_side_by_side(folder, depth)) == sorted(files.walk(folder, depth=depth))
    assert len(set(starts)) > 10
