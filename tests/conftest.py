import functools
import logging
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.emulators import cloud_environment
from tests.support.s3_server import S3Server, aws_environment, free_port

# Before anything imports a client: whatever the developer's shell says, tests reach only loopback.
S3_PORT = free_port()
INHERITED = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_", "RAY_ADDRESS", "RAY_CAPTION_GPUS", "RAY_CAPTION_CPUS")
for name in [name for name in os.environ if name.startswith(INHERITED) or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ.update(aws_environment(S3_PORT), HF_HUB_OFFLINE="1", NO_PROXY="127.0.0.1")
os.environ.update(cloud_environment("gs", free_port()) | cloud_environment("az", free_port()), NO_GCE_CHECK="true")
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # It speaks gRPC to Google, whatever the emulator's address.
os.environ["RAY_ADDRESS"] = "local"  # Tests have few images, and must get a private Ray all the same.
os.environ.update(HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"


UNAVOIDABLE_SKIPS = ("no GPU", "this processor", "the real datasets", "this copy lacks the commit")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips for want of something installable")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker(pytest.mark.ray)
        if "backbone_of" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        *_, reason = report.longrepr
        if not any(excuse in reason for excuse in UNAVOIDABLE_SKIPS):
            report.outcome, report.longrepr = "failed", f"{reason}, and --no-skips forbids that"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["RAY_CAPTION_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def quiet_log():
    """The command line and Ray's logging settings turn the log up, and would leave it so for the next test."""
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("ray_caption").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def no_look_ups(monkeypatch):
    """A URL that slips into a test's list must not be fetched."""
    real = socket.getaddrinfo

    def look_up(host, port, family=0, type=0, proto=0, flags=0):
        if host not in (None, "", "localhost", socket.gethostname()):
            flags |= socket.AI_NUMERICHOST
        return real(host, port, family, type, proto, flags)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the real datasets are not beside this checkout")
    return REAL_DATA


@pytest.fixture(scope="session")
def backbone_of():
    """From a bundled model's name to its real backbone."""
    from ray_caption import InputError
    from ray_caption.artifacts.backbone_files import fetch_pinned_backbone
    from ray_caption.artifacts.model_folder import load_model

    def fetch(name):
        spec = load_model(name).description.backbone
        try:
            return fetch_pinned_backbone(spec)
        except InputError:
            pytest.skip(f"{spec.name} is not in the hub's cache; `make backbone` fetches it")

    return fetch


@pytest.fixture(scope="session")
def real_backbone(backbone_of):
    return backbone_of("resnet50")


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    from tests.support.tiny import write_backbone

    return write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tiny_backbone):
    from tests.support.tiny import write_model

    return write_model(tmp_path_factory.mktemp("model"), tiny_backbone)


@pytest.fixture(scope="session")
def ray_cluster():
    """The product's own private Ray, started once."""
    from ray_caption.distributed.cluster.runtime import connect
    from ray_caption.distributed.cluster.scope import ray_scope

    with ray_scope():
        connect()
        yield


@pytest.fixture
def executor():
    from tests.support.local import Watched

    return Watched()


@pytest.fixture
def caption(executor, tiny_model):
    """`caption` with the tiny model, on the test's executor."""
    from tests.support import local

    return functools.partial(local.caption, executor=executor, model=tiny_model)


@pytest.fixture(scope="session")
def trained_work(tmp_path_factory, tiny_backbone):
    """A work folder whose run `default` has learned the generated scenes. Tests must not change it."""
    import ray_caption
    from tests.support import local
    from tests.support.scenes import write_dataset
    from tests.support.tiny import SIZES

    folder = tmp_path_factory.mktemp("trained")
    ray_caption.prepare(write_dataset(folder / "data", 240, 60), folder / "work")
    local.extract(folder / "work", backbone=tiny_backbone)
    local.topics(folder / "work", learning_rate=0.05)
    local.train(folder / "work", model=SIZES, epochs=6, patience=6, learning_rate=0.02, precision="float32")
    return folder / "work"


@pytest.fixture(scope="session")
def trained_model(trained_work):
    return trained_work / "runs/default/model"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3"), S3_PORT) as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    from ray_caption.storage import s3

    name = f"bucket-{secrets.token_hex(4)}"
    s3.client().create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, **environment):
        command = [sys.executable, "-m", "ray_caption", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=500)

    return run
