# simNet on Flickr30k with the paper's settings (Liu et al., EMNLP 2018). It takes GPUs; this file has not been run.
workdir: work/flickr30k-simnet

prepare:
  datasets: flickr30k/dataset_flickr30k.json  # Karpathy's splits, with the photos under the same folder

extract:
  backbone: timm/resnet152.tv_in1k

topics:
  model: work/coco-simnet/runs/default/model  # COCO's extractor: run jobs/coco-simnet.yaml first

model:
  input_attention: true
  shared_scorer: true
  gate_temperature: 1
  gate_penalty: 0
  visual_attention_size: 49
  topic_attention_size: 5
  topics: 5
  layer_norm: false
  dropout: 0

train:
  batch_size: 16  # 80 captions
  betas: [0.8, 0.999]
  label_smoothing: 0
  gate_warm_up: 0
  patience: 50
  visual_attention_first: false
  epochs: 20
  schedule: constant
  learning_rate: 4e-4
  fine_tune_epochs: 30  # 50 in all
  fine_tune_rate: 1e-5
  half_life: 50

caption:
  split: test
  output: work/flickr30k-simnet-captions

evaluate:
