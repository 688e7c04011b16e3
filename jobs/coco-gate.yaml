# Does simNet's gate help? The paper's full model, at half its widths, on the features and topics of coco-resnet50.yaml.
#   ray-caption run jobs/coco-gate.yaml
#   ray-caption run jobs/coco-gate.yaml --set model.gate=0.5 --set train.name=no-gate --set caption.output=work/no-gate
#   ray-caption evaluate work/gate work/coco-resnet50 --split test --against work/no-gate
workdir: work/coco-resnet50

model:
  grid_size: 256
  embedding_size: 128
  hidden_size: 256
  input_attention: true
  shared_scorer: true
  gate_temperature: 1
  gate_penalty: 0
  visual_attention_size: 49
  topics: 5
  dropout: 0.1

train:
  name: gate
  epochs: 1
  batch_size: 32
  learning_rate: 4e-3
  gate_warm_up: 0

caption:
  split: test
  output: work/gate
