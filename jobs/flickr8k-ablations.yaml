# The data and the training budget that every row of the ablation table shares.
#   python -m benchmarks.ablations jobs/flickr8k-ablations.yaml
workdir: work/flickr8k

prepare:
  datasets: ../shared/data/flickr8k

extract:
  backbone: timm/resnet50.a1_in1k

train:
  epochs: 3
  batch_size: 16
  optimizer: adam
  learning_rate: 2e-3
  seed: 0
  workers: 1
