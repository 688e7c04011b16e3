"""A scripted server of chat completions, on loopback. Its usual caption tells the size of what it was sent."""

import base64
import io
import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from PIL import Image

CUT_OFF = object()
"""A script's answer that ends in the middle of its body."""


def completion(text, ending="stop", tokens=3, **message):
    choice = {"message": {"content": text, **message}, "finish_reason": ending}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": tokens}}


def failure(status, message="no", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): value for name, value in headers.items()}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def chat_server():
    """Set `script` on what this yields. It is given each request, and returns None for the usual answer."""
    state = SimpleNamespace(script=lambda request: None, requests=[], open=0, most_open=0)
    counting = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            picture, text = body["messages"][0]["content"]
            image = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
            request = SimpleNamespace(body=body, prompt=text["text"], image=image, time=time.monotonic())
            request.key, request.is_probe = self.headers["Authorization"], image.size == (64, 64)
            request.path, request.headers = self.path, self.headers
            with counting:
                state.requests.append(request)
                state.open += 1
                state.most_open = max(state.most_open, state.open)
            usual = f"A photo of {image.width} by {image.height}."
            usual = json.dumps({"caption": usual}) if "response_format" in body else usual
            answer = state.script(request) or completion(usual)
            with counting:
                state.open -= 1
            status, content, *headers = completion("Never whole.") if answer is CUT_OFF else answer
            data = json.dumps(content).encode()
            with suppress(OSError):  # The client may have given up.
                self.send_response_only(status)
                for name, value in {"Content-Length": len(data), **dict(*headers)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data[:10] if answer is CUT_OFF else data)

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        state.endpoint = f"http://127.0.0.1:{server.server_address[1]}/v1"
        try:
            yield state
        finally:
            server.shutdown()
