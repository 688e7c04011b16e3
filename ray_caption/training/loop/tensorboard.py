"""TensorBoard curves. Each checkpoint adds one whole file, which works on S3 and never repeats a lost step."""

import tempfile
import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from ray_caption.storage import files


class TensorBoardWriter:
    def __init__(self, folder: str) -> None:
        self._folder, self._events = folder, list[Event]()

    def add(self, images_seen: int, values: dict[str, float | None]) -> None:
        """Images, not steps, so that runs with different batch sizes line up."""
        self._events += [
            Event(wall_time=time.time(), step=images_seen, summary=scalar(name, value))
            for name, value in values.items()
            if value is not None
        ]

    def flush(self) -> None:
        if not self._events:
            return
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "events")
            writer = RecordWriter(str(path))
            for event in self._events:
                writer.write(event.SerializeToString())
            writer.close()
            name = f"events.out.tfevents.{int(time.time())}.{self._events[-1].step:012}.{time.time_ns()}"
            files.write_bytes(files.join(self._folder, name), path.read_bytes())
        self._events.clear()
