"""The driver's side of training: where a run starts, and how it resumes."""
