# simNet on Flickr8k with frozen SigLIP features, from the photos to the test scores.
#   ray-caption run jobs/flickr8k-siglip.yaml --set prepare.datasets=FOLDER
workdir: work/flickr8k-siglip

prepare:
  datasets: ../shared/data/flickr8k  # the folder that Flickr8k's two archives were unpacked in

extract:
  backbone: google/siglip-base-patch16-224
  grid: 7
  precision: bfloat16

topics:

train:
  workers: 1

caption:
  split: test
  output: work/flickr8k-siglip-captions

evaluate:
  intervals: true
