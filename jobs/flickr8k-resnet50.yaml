# The best recipe that we know for frozen ResNet-50 features on Flickr8k: the defaults, then self-critical training.
#   ray-caption run jobs/flickr8k-resnet50.yaml --set prepare.datasets=FOLDER
workdir: work/flickr8k-resnet50

prepare:
  datasets: ../shared/data/flickr8k  # the folder that Flickr8k's two archives were unpacked in

extract:
  backbone: timm/resnet50.a1_in1k
  precision: bfloat16

topics:

train:
  self_critical_epochs: 6
  workers: 1

caption:
  split: test
  output: work/flickr8k-resnet50-captions

evaluate:
  intervals: true
