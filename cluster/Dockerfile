# One image for the head and all workers. From the repository's root:
#   docker build -f cluster/Dockerfile -t REGISTRY/ray-caption:0.1.0 .
FROM rayproject/ray:2.61.0-py311-gpu

# Java is for METEOR and Stanford's tokenizer, in `evaluate`.
RUN sudo apt-get update \
    && sudo apt-get install --yes --no-install-recommends default-jre-headless \
    && sudo rm -rf /var/lib/apt/lists/*

COPY --chown=ray pyproject.toml README.md /tmp/source/
COPY --chown=ray ray_caption /tmp/source/ray_caption
RUN pip install --no-cache-dir /tmp/source "ray==2.61.0" && rm -rf /tmp/source
