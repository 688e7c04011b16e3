# Semantic attention (ATT-FCN) on Flickr8k. It shares its features with jobs/flickr8k.yaml.
#   ray-caption run jobs/flickr8k-attfcn.yaml --set prepare.datasets=FOLDER
workdir: work/flickr8k

prepare:
  datasets: ../shared/data/flickr8k  # the folder that Flickr8k's two archives were unpacked in

extract:
  backbone: timm/resnet50.a1_in1k

topics:
  kind: all
  words: 1000

model:
  decoder: attfcn
  embedding_size: 300
  topics: 10

train:
  name: attfcn
  optimizer: rmsprop
  learning_rate: 1e-3
  epochs: 5

caption:
  split: test
  output: work/flickr8k-attfcn-captions

evaluate:
