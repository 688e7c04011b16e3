# simNet on SigLIP, on a CPU, from all or part of COCO in Karpathy's layout. It copies no names.
#   ray-caption run jobs/coco-siglip.yaml --set prepare.datasets=FOLDER/dataset_coco.json
workdir: work/coco-siglip

prepare:
  datasets: coco/dataset_coco.json
  max_train_images: 18000  # What two cores do in an hour and a half. With a GPU, take this line out.

extract:
  backbone: google/siglip-base-patch16-224
  grid: 7
  precision: int8  # For CPUs. On GPUs, add --set extract.precision=auto.

topics:
  folds: 3
  epochs: 2

model:
  visual_attention_size: 96
  topics: 5
  dropout: 0.3

train:
  balance: 0.25
  epochs: 5
  batch_size: 32
  learning_rate: 3e-3
