# simNet on Flickr8k with frozen ResNet-50 features, from the photos to the test scores.
#   ray-caption run jobs/flickr8k.yaml --set prepare.datasets=FOLDER
workdir: work/flickr8k

prepare:
  datasets: ../shared/data/flickr8k  # the folder that Flickr8k's two archives were unpacked in

extract:
  backbone: timm/resnet50.a1_in1k

topics:

# The full model of the paper. Leave this section out for the tuned defaults.
model:
  input_attention: true
  shared_scorer: true
  gate_temperature: 1
  gate_penalty: 0
  visual_attention_size: 49
  topics: 5
  dropout: 0.3

train:
  epochs: 8
  learning_rate: 2e-3
  gate_warm_up: 0

caption:
  split: test
  output: work/flickr8k-captions

evaluate:
