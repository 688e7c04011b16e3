# How the bundled model `resnet50` is made, from all or part of COCO in Karpathy's layout.
#   ray-caption run jobs/coco-resnet50.yaml --set prepare.datasets=FOLDER/dataset_coco.json
workdir: work/coco-resnet50

prepare:
  datasets: coco/dataset_coco.json

extract:
  backbone: timm/resnet50.a1_in1k
  precision: int8  # For CPUs. On GPUs, add --set extract.precision=auto.

topics:
  folds: 3
  epochs: 2

model:
  visual_attention_size: 96
  topics: 5
  dropout: 0.2

train:
  balance: 0.25
  epochs: 3  # What two cores do in three quarters of an hour.
  batch_size: 32
  learning_rate: 3e-3
  gate_warm_up: 0.1
