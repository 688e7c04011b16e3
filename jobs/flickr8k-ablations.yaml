# The data and the training budget that every row of the ablation table shares.
#   python -m benchmarks.ablations jobs/flickr8k-ablations.yaml
workdir: work/flickr8k

prepare:
  datasets: ../shared/data/flickr8k

extract:
  backbone: timm/resnet50.a1_in1k

model:
  # Half the usual widths, which makes a row less than half the work.
  grid_size: 256
  hidden_size: 256
  dropout: 0.3
  input_attention: true
  shared_scorer: true
  gate_temperature: 1
  gate_penalty: 0
  visual_attention_size: 49
  topic_attention_size: 64
  topics: 5

train:
  epochs: 3
  batch_size: 16
  optimizer: adam
  learning_rate: 2e-3
  gate_warm_up: 0
  seed: 0
  workers: 1
