# How the starter model, `siglip-fast`, is made, from all or part of COCO in Karpathy's layout.
#   ray-caption run jobs/starter.yaml --set prepare.datasets=FOLDER/dataset_coco.json
workdir: work/coco-siglip-fast

prepare:
  datasets: coco/dataset_coco.json
  min_count: 10  # Fewer words make the model smaller, and each step of the search cheaper.

extract:
  backbone: google/siglip-base-patch16-224
  size: 160  # Half the tokens of 224. At 128, SigLIP no longer sees what is there.
  grid: 5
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
  epochs: 3
  batch_size: 32
  learning_rate: 3e-3
  gate_warm_up: 0.1
