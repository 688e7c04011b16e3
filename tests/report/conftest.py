import json
import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright

from tests.support.deliveries import CAPTIONS, set_captions
from tests.support.scenes import write_photos

OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos", range(3))
    (tmp_path / "photos/bad.jpg").touch()
    return tmp_path / "photos"


@pytest.fixture
def out(caption, photos, tmp_path):
    caption(photos, tmp_path / "out")
    set_captions(tmp_path / "out", CAPTIONS)
    return tmp_path / "out"


@pytest.fixture
def exiftool():
    if not shutil.which("exiftool"):
        pytest.skip("ExifTool is not on the PATH")

    def run(path, *arguments):
        printed = subprocess.run(["exiftool", *(arguments or ["-json"]), path], capture_output=True, check=True).stdout
        return None if arguments else json.loads(printed)[0]

    return run
