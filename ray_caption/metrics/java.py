"""pycocoevalcap's two Java programs, run without its wrappers' traps."""

import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from pycocoevalcap.meteor import meteor
from pycocoevalcap.tokenizer import ptbtokenizer

from ray_caption.errors import RayCaptionError
from ray_caption.text.tokens import with_spaces

JAVA = ("java", "-Dfile.encoding=UTF-8")
_ByImage = Mapping[int, list[str]]


def java_works() -> bool:
    try:
        return subprocess.run([*JAVA, "-version"], capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def ptb_tokenize(texts: Sequence[str]) -> list[str]:
    """Stanford's tokenizer. The stock wrapper writes into site-packages and overlooks a failure."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    # It answers line by line, so any line break inside a text would shift all the later ones.
    lines = "".join(" ".join(with_spaces(text).replace("|||", " ").split()) + "\n" for text in texts)
    command = [*JAVA, "-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    result = subprocess.run(command, input=lines.encode(errors="replace"), capture_output=True, check=False)
    answers = result.stdout.decode().split("\n")[:-1]
    if result.returncode or len(answers) != len(texts):
        raise RayCaptionError(f"Java's tokenizer failed: {result.stderr.decode(errors='replace').strip()[-300:]}")
    dropped = set(ptbtokenizer.PUNCTUATIONS)
    return [" ".join(word for word in line.rstrip().split(" ") if word not in dropped) for line in answers]


class _Meteor(meteor.Meteor):  # type: ignore[misc]
    """The stock scorer on a process that we own: its own clean-up deadlocks after an error."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.meteor_p, self.lock = process, threading.Lock()

    def __del__(self) -> None:
        pass


@contextmanager
def meteor_scorer() -> Iterator[Callable[[_ByImage, _ByImage], Future[float]]]:
    """A function of references and candidates. Java takes seconds to load its paraphrases, so it starts at once."""
    jar = Path(meteor.__file__).with_name(meteor.METEOR_JAR)
    command = [*JAVA, "-Xmx2G", "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]

    def score(references: _ByImage, candidates: _ByImage) -> float:
        try:
            return _Meteor(process).compute_score(references, candidates)[0]
        except (OSError, ValueError):
            raise RayCaptionError("METEOR's Java process failed. It needs 2 GB of free memory.") from None

    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, cwd=jar.parent, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            yield lambda references, candidates: pool.submit(score, references, candidates)
        finally:
            process.kill()
