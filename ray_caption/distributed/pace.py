"""From the times that one pool of workers took, to the time that another would take."""

from typing import NamedTuple

import pyarrow as pa

from ray_caption.batch.predictor import MODEL_SECONDS
from ray_caption.distributed.cluster.sizing import Pool
from ray_caption.images.loading import DECODE_SECONDS, READ_SECONDS


class Pace(NamedTuple):
    """The seconds in each step."""

    read: float
    decode: float
    model: float

    def plus(self, block: pa.Table) -> "Pace":
        added = (float(block[name].to_numpy().sum()) for name in (READ_SECONDS, DECODE_SECONDS, MODEL_SECONDS))
        return Pace(*(own + more for own, more in zip(self, added, strict=True)))

    def seconds_per_image(self, tried: Pool, pool: Pool, waits_for_server: bool = False) -> float:
        """On `pool`, if this is one image's pace on `tried`."""
        loading = (self.read + self.decode) / pool.feeders
        if waits_for_server:  # The cap on requests is the whole job's, so more workers add nothing.
            return max(loading, self.model / tried.workers)
        if pool.gpus_each:
            return max(loading, self.model / pool.workers)
        # On CPUs the loaders and the model share the cores.
        return max(loading, (self.model * tried.threads + self.decode) / (pool.workers * pool.threads))
