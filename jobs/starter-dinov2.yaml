# How the bundled model `dinov2` is made: the model of jobs/flickr8k-dinov2.yaml goes on with Flickr8k's training split and
# most of 2,344 photos of COCO val2017.
workdir: work/starter-dinov2

prepare:
  datasets: [../shared/data/flickr8k, ../shared/data/coco]
  # These split the COCO photos only; Flickr8k has its own splits.
  val_share: 0.05
  test_share: 0.15

extract:
  backbone: facebook/dinov2-small
  size: 224
  grid: 8
  precision: bfloat16

topics:

train:
  start_from: work/flickr8k-dinov2/runs/default/model
  epochs: 4
  learning_rate: 2e-3
  workers: 1
