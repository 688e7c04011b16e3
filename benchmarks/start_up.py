"""From pressing Enter to the prompt, with warm caches.

python -m benchmarks.start_up PHOTOS
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time

from benchmarks.pairs import take_turns


def milliseconds(*arguments: str) -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "ray_caption", *arguments], check=True, capture_output=True)
    return 1000 * (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    with tempfile.TemporaryDirectory() as output:
        arguments = [
            "caption",
            parser.parse_args().photos,
            "-o",
            output,
            "--limit",
            "10",
            "--overwrite",
            "--model",
            "resnet50",
        ]
        ten = functools.partial(milliseconds, *arguments)
        ten()
        take_turns({"ten photos": ten, "--help": functools.partial(milliseconds, "--help")}, 3, "ms")


if __name__ == "__main__":
    main()
