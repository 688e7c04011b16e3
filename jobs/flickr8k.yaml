# simNet on Flickr8k with frozen ResNet-50 features, from the photos to the test scores.
#   ray-caption run jobs/flickr8k.yaml --set prepare.datasets=FOLDER
workdir: work/flickr8k

prepare:
  datasets: ../shared/data/flickr8k  # the folder that Flickr8k's two archives were unpacked in

extract:
  backbone: timm/resnet50.a1_in1k

topics:

train:
  epochs: 8

caption:
  split: test
  output: work/flickr8k-captions

evaluate:
