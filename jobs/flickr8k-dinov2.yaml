# simNet on Flickr8k with frozen DINOv2-small features, from the photos to the test scores.
#   ray-caption run jobs/flickr8k-dinov2.yaml --set prepare.datasets=FOLDER
workdir: work/flickr8k-dinov2

prepare:
  datasets: ../shared/data/flickr8k  # the folder that Flickr8k's two archives were unpacked in

extract:
  backbone: facebook/dinov2-small
  size: 224
  grid: 8
  precision: bfloat16

topics:

train:
  workers: 1

caption:
  split: test
  output: work/flickr8k-dinov2-captions

evaluate:
  intervals: true
