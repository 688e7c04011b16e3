"""`caption --model openai:NAME` against a plain asyncio loop on the same client, at a loopback server that only waits.

python -m benchmarks.server_load --in-flight 256 --latency 0.2
"""

import argparse
import asyncio
import base64
import random
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from aiohttp import web

from benchmarks.pairs import in_fresh_process
from ray_caption.images.decoding import blank_jpeg

REPLY = {"choices": [{"message": {"content": "A grey square."}, "finish_reason": "stop"}]}


def plain_loop(endpoint: str, folder: str, in_flight: int) -> int:
    """It sends the files as they are, and stores nothing."""
    import openai

    async def run() -> int:
        slots = asyncio.Semaphore(in_flight)

        async def ask(path: Path) -> None:
            async with slots:
                image = {"url": f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}"}
                content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "Write a caption."}]
                await client.chat.completions.create(model="waiter", messages=[{"role": "user", "content": content}])

        async with openai.AsyncOpenAI(
            base_url=endpoint, api_key="none", http_client=openai.DefaultAioHttpClient()
        ) as client:
            return len(await asyncio.gather(*map(ask, Path(folder).iterdir())))

    return asyncio.run(run())


def product(endpoint: str, folder: str, in_flight: int) -> int:
    import ray_caption

    with tempfile.TemporaryDirectory() as output:
        settings = {"endpoint": endpoint, "requests_in_flight": in_flight}
        return ray_caption.caption(folder, output, model="openai:waiter", **settings).succeeded


def serve(latency: float, spans: list[tuple[float, float]]) -> str:
    """Notes when each request began and ended. Replies take from half to one and a half times the latency."""
    draws = random.Random(0)

    async def answer(request: web.Request) -> web.Response:
        start = time.monotonic()
        await request.read()
        await asyncio.sleep(latency * draws.uniform(0.5, 1.5))
        spans.append((start, time.monotonic()))
        return web.json_response(REPLY)

    app, loop = web.Application(), asyncio.new_event_loop()
    app.router.add_post("/chat/completions", answer)
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--in-flight", type=int, default=256)
    parser.add_argument("--latency", type=float, default=0.2)
    parser.add_argument("--images", type=int, default=20_000)
    asked, spans = parser.parse_args(), []
    endpoint, jpeg = serve(asked.latency, spans), blank_jpeg()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(asked.images):
            Path(folder, f"{number}.jpg").write_bytes(jpeg)
        for name in ("plain_loop", "product"):
            spans.clear()
            done = in_fresh_process(f"benchmarks.server_load:{name}", endpoint, folder, asked.in_flight)
            starts, ends = np.array(spans).T
            first, last = np.quantile(starts, [0.3, 0.8])  # The steady middle of the run
            busy = (ends.clip(first, last) - starts.clip(first, last)).sum() / (last - first) / asked.in_flight
            print(
                f"{name}: {done:.0f} done, {len(spans) / 2 / (last - first):.0f} a second, {busy:.1%} busy", flush=True
            )


if __name__ == "__main__":
    main()
