"""The topic extractor's training, as one task on a GPU or on one node's cores."""

from collections.abc import Callable

import ray
import torch

from ray_caption.distributed import cluster
from ray_caption.distributed.elastic import Elastic
from ray_caption.distributed.failures import plain_errors
from ray_caption.distributed.relay import relay
from ray_caption.distributed.shared_paths import check_shared
from ray_caption.distributed.sizing import size_inference
from ray_caption.learning.topics import TopicResult, TopicTask, learn_topics
from ray_caption.progress import counted, log


def learn_topics_on_cluster(task: TopicTask, on_progress: Callable[[int, int], None]) -> TopicResult:
    pool = Elastic(lambda nodes: size_inference(nodes, len(task.folds), workers=1)).wait_for_pool()
    check_shared(task.store.parts[:1])
    log.info("Learning %s on %s", counted(task.counts.shape[1], "topic word"), pool.describe("automatic precision"))
    with relay(on_progress) as (sender,), cluster.telling_of_waits(pool), plain_errors():

        @ray.remote(num_cpus=pool.cpus_each, num_gpus=pool.gpus_each)
        def learn(task: TopicTask) -> TopicResult:
            torch.set_num_threads(pool.threads)
            return learn_topics(task, torch.device(pool.device), sender.now_and_then)

        return ray.get(learn.remote(task))
