"""One function a command: it checks its input, then does the work or hands it to `distributed`."""
