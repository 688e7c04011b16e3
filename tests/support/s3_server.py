"""A real S3 server on loopback: MinIO where it is installed, else moto's."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

KEY, SECRET = "test-key", "test-secret-never-shown"
HAS_MINIO = shutil.which("minio") is not None


def aws_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class S3Server:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port

    def start(self):
        if HAS_MINIO:
            command = ["minio", "server", str(self.folder / "data"), "--address", f"127.0.0.1:{self.port}", "--quiet"]
            command += ["--certs-dir", str(self.folder / "certs")]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        minio = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(command, env=os.environ | minio, stdout=quiet, stderr=quiet)
        for _ in range(600):
            if self._answers():
                return
            time.sleep(0.1)
        self.kill()
        raise RuntimeError("the S3 server did not start")

    @property
    def pid(self):
        return self._process.pid

    def _answers(self):
        path = "minio/health/cluster" if HAS_MINIO else ""
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"http://127.0.0.1:{self.port}/{path}", timeout=2).close()
        except OSError:
            return False
        return True

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
