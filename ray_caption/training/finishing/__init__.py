"""What a model gets once its weights are final."""
