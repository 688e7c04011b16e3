# The second of the two jobs that make the bundled model `siglip`. The first, coco-siglip.yaml, ends with its gate stuck at 1,
# which shuts out the attention over the grid. A high temperature brings the gate back, and two more epochs teach that attention.
#   ray-caption train work/coco-siglip --config jobs/coco-siglip-second.yaml
workdir: work/coco-siglip

model:
  gate_temperature: 50
  gate_penalty: 0

train:
  name: second
  start_from: work/coco-siglip/runs/default/model
  balance: 0.25
  epochs: 2
  batch_size: 32
  learning_rate: 2e-3
