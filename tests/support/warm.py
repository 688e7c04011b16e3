"""The real program, without the seconds that its imports take.

One process imports the large libraries, and then forks for each command. So a command still has its own process,
folder, environment and exit status.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

LIBRARIES = ("torch", "timm", "pandas", "pyarrow.parquet", "boto3", "ray.data", "ray.train.torch", "ray.tune")
COMMAND_SECONDS = 600


@contextmanager
def warm_python(site, scratch):
    """Yields a function that runs `ray-caption ...` or `python -c ...`, with the package that lies in `site`."""
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", __file__], env=environment, process_group=0, **pipes) as server:

        def run(words, folder, **variables):
            streams = [scratch / "stdout", scratch / "stderr"]
            print(json.dumps([words, str(folder), variables, list(map(str, streams))]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            return subprocess.CompletedProcess(words, status, *map(Path.read_text, streams))

        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def serve():
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each child would spend a second collecting these as it exits.
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            return become(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    return None


def become(words, folder, variables, streams):
    signal.alarm(COMMAND_SECONDS)
    os.chdir(folder)
    os.environ.update(variables)
    for descriptor, (path, mode) in enumerate(zip([os.devnull, *streams], "rww", strict=True)):
        with open(path, mode) as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = words
    if words[:2] == ["python", "-c"]:
        exec(words[2], {"__name__": "__main__"})
    else:
        runpy.run_module("ray_caption", run_name="__main__")


if __name__ == "__main__":
    serve()
