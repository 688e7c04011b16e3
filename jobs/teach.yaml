# A large model captions a sample, simNet learns from that, and then simNet captions the whole collection.
#   ray-caption run jobs/teach.yaml --set caption.input=PHOTOS
workdir: work/teach

teacher:
  model: hf:HuggingFaceTB/SmolVLM-256M-Instruct
  sample_size: 1000

prepare:
  min_count: 2

extract:
  model: siglip-fast

topics:

train:
  start_from: siglip-fast
  learning_rate: 2e-3
  replay: 0  # The student is for this collection alone.

caption:
  input: photos
  output: work/taught
  max_words: 30
  sentence_case: true

# How near the student is to its teacher, on the tenth of the sample that it did not learn from.
evaluate:
  split: test
  intervals: true
