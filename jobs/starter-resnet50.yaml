# How the bundled model `resnet50` is made: Flickr8k's training split, and most of 2,344 photos of COCO val2017.
workdir: work/starter-resnet50

prepare:
  datasets: [../shared/data/flickr8k, ../shared/data/coco]
  # These split the COCO photos only; Flickr8k has its own splits.
  val_share: 0.05
  test_share: 0.15

extract:
  backbone: timm/resnet50.a1_in1k

topics:

model:
  input_attention: true
  shared_scorer: true
  gate_temperature: 1
  visual_attention_size: 49
  topics: 5
  dropout: 0.3

train:
  epochs: 8
  learning_rate: 2e-3
  gate_warm_up: 0
