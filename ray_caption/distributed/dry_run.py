"""Running a model on a sample of a plan, and scaling its times up to the whole job."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ray_caption.batch.devices import GPU_BATCH
from ray_caption.batch.job import results_until_done
from ray_caption.batch.plan import DONE, Plan
from ray_caption.batch.predictor import MODEL_SECONDS, ImageWork
from ray_caption.distributed.cluster.sizing import Pool
from ray_caption.distributed.executors import Executor
from ray_caption.distributed.pace import Pace
from ray_caption.images.loading import DECODE_SECONDS, READ_SECONDS
from ray_caption.progress import meter

# A worker's first batch is slow, so even a small sample must give it several.
_BATCH = {"cpu": 16, "cuda": GPU_BATCH}


@dataclass(frozen=True)
class TrialRun:
    """The results of a sample, with the time that each image took in each step."""

    rows: pa.Table
    elapsed: float
    pool_for: Callable[[int], Pool]
    """The pool that a job of so many images gets."""
    waits_for_server: bool

    def seconds_for(self, images: int) -> float:
        """Start-up and work."""
        start_up = max(0, self.elapsed - len(self.rows) * self._seconds_per_image(self.pool_for(len(self.rows))))
        return start_up + images * self._seconds_per_image(self.pool_for(images))

    def _seconds_per_image(self, pool: Pool) -> float:
        tried = self.pool_for(len(self.rows))
        model, decode = (float(np.median(self.rows[name].to_numpy())) for name in (MODEL_SECONDS, DECODE_SECONDS))
        read = float(self.rows[READ_SECONDS].to_numpy().mean())  # Reading ahead puts all the waits into a few blocks.
        return Pace(read, decode, model).seconds_per_image(tried, pool, self.waits_for_server)


def run_trial(work: ImageWork, plan: Plan, executor: Executor) -> TrialRun:
    """Process what the plan has pending, and write none of it."""
    started, blocks = time.monotonic(), []
    device = executor.pool_for(work, plan.count_pending()).device
    batch_size = work.batch_size(device) or _BATCH[device]
    work = replace(work, folder=None, settings=work.settings.model_copy(update={"batch_size": batch_size}))
    row_status = plan.backlogs[0].row_status
    results = results_until_done(work, plan, executor)
    with meter("Trying", plan.count_pending()) as shown, closing(results):
        for block in results:
            blocks.append(block.filter(row_status[block["_row"].to_numpy()] != DONE))
            row_status[block["_row"].to_numpy()] = DONE
            shown.update(sum(map(len, blocks)))
    return TrialRun(
        pa.concat_tables(blocks, promote_options="default"),
        time.monotonic() - started,
        lambda images: executor.pool_for(work, images),
        waits_for_server=work.model.needs.max_workers is not None,
    )
