"""Decoding in a child process, so that a file that crashes or hangs a decoder costs only its own row."""

import atexit
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from PIL import Image, PngImagePlugin

from ray_caption.errors import RayCaptionError
from ray_caption.images.decoding import TooManyPixelsError, decode_image
from ray_caption.images.formats import DecodeOptions

# The first byte of each reply.
_PIXELS, _TOO_LARGE, _NO_MEMORY, _CORRUPT = b"P", b"L", b"M", b"C"


class DecodingCrashedError(Exception):
    pass


class DecodingProcess:
    """Decodes images in a child process, so that a crash or a hang costs one image."""

    def __init__(self, options: DecodeOptions, seconds: float) -> None:
        self._options, self._seconds = options, seconds
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forget_child)

    def decode(self, data: bytes) -> bytes:
        """Like `decode_image`. Raises TooManyPixelsError, ValueError, TimeoutError,
        MemoryError or DecodingCrashedError.
        """
        with self._lock:
            reply = self._ask(data)
            if isinstance(reply, int):
                # The child may have been killed or starved from outside. Only a second death is the file's doing.
                reply = self._ask(data)
        if reply == -signal.SIGALRM:
            raise TimeoutError(f"decoding took more than {self._seconds:g} s")
        if reply in (-signal.SIGKILL, _NO_MEMORY):  # SIGKILL is how the kernel frees memory.
            raise MemoryError("the machine ran out of memory")
        if isinstance(reply, int):
            raise DecodingCrashedError(f"the decoder crashed ({signal.strsignal(-reply) if reply < 0 else reply})")
        if reply[:1] == _PIXELS:
            return reply[1:]
        raise (TooManyPixelsError if reply[:1] == _TOO_LARGE else ValueError)(reply[1:].decode())

    def _ask(self, data: bytes) -> bytes | int:
        """The child's reply, or its exit status if it died."""
        process, connection = self._child = self._child or self._start()
        try:
            connection.send_bytes(data)
            return connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            return process.returncode
        except BaseException:
            # Ray cancels a task with KeyboardInterrupt. A reply left unread would be taken for the next image's.
            self.close()
            raise

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = json.dumps([theirs.fileno(), self._seconds, *self._options])
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        connection = Connection(ours.detach())
        try:
            connection.recv_bytes()
        except (EOFError, OSError):
            connection.close()
            raise RayCaptionError(f"The image decoder did not start (exit status {process.wait()}).") from None
        return process, connection

    def _forget_child(self) -> None:
        """A forked process needs a child of its own, or two would read each other's replies."""
        self._child, self._lock = None, threading.Lock()

    def close(self) -> None:
        if self._child:
            process, connection = self._child
            self._child = None
            connection.close()
            process.kill()
            process.wait()


@functools.cache
def decoding_process(options: DecodeOptions, seconds: float) -> DecodingProcess:
    """One child serves all of this process's threads and tasks."""
    return DecodingProcess(options, seconds)


def _serve(connection: Connection, seconds: float, options: DecodeOptions) -> None:
    Image.MAX_IMAGE_PIXELS = None  # `decode_image` has its own limit.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors leave megabytes of XMP.
    # SIGALRM's default action ends the process even inside C code, where no Python handler would run.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    connection.send_bytes(b"ready")
    while True:
        data = connection.recv_bytes()
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            reply = _PIXELS + decode_image(data, options)
        except MemoryError:
            reply = _NO_MEMORY
        except Exception as error:  # Pillow's decoders raise nearly every type.
            kind = _TOO_LARGE if isinstance(error, TooManyPixelsError) else _CORRUPT
            reply = kind + (str(error) or type(error).__name__).encode(errors="replace")
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send_bytes(reply)


if __name__ == "__main__":
    descriptor, time_limit, *fields = json.loads(sys.argv[1])
    try:
        _serve(Connection(descriptor), time_limit, DecodeOptions(*fields))
    except (EOFError, OSError, KeyboardInterrupt):
        sys.exit(0)  # The parent has finished or died.
