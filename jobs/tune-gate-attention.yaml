# Searches simNet's gate and attentions, on a work folder that has its features and topics.
#   ray-caption tune work/flickr8k --config jobs/tune-gate-attention.yaml
workdir: work/flickr8k

tune:
  trials: 12
  reduction: 3
  max_images: 1000  # Sized for two cores. On GPUs, leave it out and raise trials.
  gpu_share: 0.25
  space:
    model.shared_scorer: {choice: [true, false]}
    model.gate_size: {choice: [32, 64, 128]}
    model.gate_temperature: {log_uniform: [0.5, 3]}
    train.gate_warm_up: {uniform: [0, 3]}
    model.input_attention: {choice: [true, false]}
    model.output_attention: {choice: [true, false]}
    model.topic_attention: {choice: [true, false]}
    model.visual_attention_size: {choice: [32, 49, 96]}
    model.topic_attention_size: {choice: [16, 64, 128]}
    model.topics: {integer: [3, 10]}
    model.dropout: {uniform: [0.15, 0.5]}
    train.learning_rate: {log_uniform: [7e-4, 4e-3]}
