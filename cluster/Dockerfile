# One image for the head and all workers. From the repository's root:
#   docker build -f cluster/Dockerfile -t REGISTRY/ray-caption:0.1.0 .
# The base and torch are both for CUDA 13.0, which needs NVIDIA's driver 580 or later on the host.
FROM rayproject/ray:2.61.0-py311-cu130

# Java is for METEOR and Stanford's tokenizer, in `evaluate`.
RUN sudo apt-get update \
    && sudo apt-get install --yes --no-install-recommends default-jre-headless \
    && sudo rm -rf /var/lib/apt/lists/*

COPY --chown=ray pyproject.toml README.md /tmp/source/
COPY --chown=ray ray_caption /tmp/source/ray_caption
# The extras are for gs:// and az://.
RUN pip install --no-cache-dir "/tmp/source[gcs,azure]" "ray==2.61.0" "torch==2.14.1" "torchvision==0.29.1" \
    && rm -rf /tmp/source
