# Caption a bucket on a cluster. Each run adds the new and changed photos, so this suits a weekly schedule.
#   ray-caption submit jobs/caption-s3.yaml --address http://127.0.0.1:8265
caption:
  input: s3://photos/2026
  output: s3://results/captions
  # model: s3://results/work/runs/default/model  # Default: the starter model.
