# Caption a collection with the starter model. Run it again to resume, or to pick up new and changed photos.
#   ray-caption run jobs/caption.yaml --set caption.input=PHOTOS
caption:
  input: photos
  output: work/captions
