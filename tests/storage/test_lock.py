"""Leases on stores that read If-Match in their own way, and the system that has no locks."""

import subprocess
import sys
import zlib
from io import BytesIO

import pytest
from botocore.exceptions import ClientError

from ray_caption import InputError
from ray_caption.storage import files, lock, s3


class OddStore:
    """Stands in for boto3's client, with one object. It matches an ETag only as `spelling` has it."""

    def __init__(self, spelling):
        self.spelling, self.data = spelling, None

    def head_object(self, **request):
        if self.data is None:
            raise ClientError({"ResponseMetadata": {"HTTPStatusCode": 404}}, "")
        return {"ETag": f'"{zlib.crc32(self.data)}"', "ContentLength": len(self.data)}

    def get_object(self, **request):
        reply = self.head_object()
        self.check(request)
        return reply | {"Body": BytesIO(self.data)}

    def put_object(self, **request):
        self.check(request)
        self.data = request["Body"]
        return self.head_object()

    def delete_object(self, **request):
        self.data = None

    def check(self, request):
        differs = "IfMatch" in request and request["IfMatch"] != self.spelling.format(zlib.crc32(self.data))
        if differs or ("IfNoneMatch" in request and self.data is not None):
            raise ClientError({"ResponseMetadata": {"HTTPStatusCode": 412}}, "")


@pytest.fixture
def store(monkeypatch):
    store = OddStore("{}")
    monkeypatch.setattr(s3, "client", lambda: store)
    monkeypatch.setattr(s3, "list_names", lambda folder: [])
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0.01)
    return store


def test_a_store_that_wants_no_quotes_renews_and_frees_a_lease(store):
    store.data = b'{"owner": 1, "renewed": 0}'  # A killed job's
    with lock.hold("s3://bucket/out") as confirm:
        before = store.data
        confirm()
        assert store.data != before
        with files.open_read("s3://bucket/out/_lock") as file:
            assert b"owner" in file.read()
    assert store.data is None


def test_a_store_that_matches_nothing_is_refused_at_once_and_left_unlocked(store):
    store.spelling = "never"
    with pytest.raises(InputError, match="cannot be locked"), lock.hold("s3://bucket/out"):
        pass
    assert store.data is None


def test_windows_is_told_the_way_on():
    code = "import sys; from ray_caption.cli import main; sys.platform = 'win32'; main()"
    done = subprocess.run([sys.executable, "-c", code, "status", "."], capture_output=True, text=True)
    assert done.returncode == 2 and "WSL" in done.stderr and "Traceback" not in done.stderr
