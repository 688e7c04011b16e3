# How the starter model, `siglip-fast`, is made. Its card says what is in the two datasets.
# `--set extract.size=224` makes `siglip`. On CPUs, `--set extract.precision=int8` halves the time of `extract`.
#   ray-caption run jobs/starter.yaml --set 'prepare.datasets=[COCO/dataset_coco.json, VARIED/dataset_varied.json]'
workdir: work/starter

prepare:
  datasets: [coco/dataset_coco.json, varied/dataset_varied.json]
  min_count: 10  # Fewer words make the model smaller, and each step of the search cheaper.

extract:
  backbone: google/siglip-base-patch16-224
  size: 160  # Half the tokens of 224. At 128, SigLIP no longer sees what is there.
  grid: 5

topics:
  source: names
  folds: 3
  epochs: 2

model:
  visual_attention_size: 96
  topics: 5
  dropout: 0.3

train:
  balance: 0.3
  drop_framing: true
  epochs: 5
  batch_size: 64
  learning_rate: 3e-3
  gate_warm_up: 0.1
