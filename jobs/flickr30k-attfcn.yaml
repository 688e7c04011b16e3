# ATT-FCN on Flickr30k with the paper's settings (You et al., CVPR 2016). It takes GPUs; this file has not been run.
# The paper's scores are an ensemble's: train five with other train.name and train.seed, and list them in caption.model.
workdir: work/flickr30k-attfcn

prepare:
  datasets: flickr30k/dataset_flickr30k.json  # Karpathy's splits, with the photos under the same folder

extract:
  backbone: timm/resnet50.a1_in1k  # in place of GoogLeNet, which timm lacks

topics:
  kind: all
  words: 1000

model:
  decoder: attfcn
  embedding_size: 300
  topics: 10
  penalty_p: 2
  penalty_q: 0.5

train:
  word_vectors: glove.6B.300d.txt
  optimizer: rmsprop
  batch_size: 51  # about 256 captions
  label_smoothing: 0
  # The paper gives neither of these.
  epochs: 20
  learning_rate: 1e-3

caption:
  split: test
  output: work/flickr30k-attfcn-captions

evaluate:
