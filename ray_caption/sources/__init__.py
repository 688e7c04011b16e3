"""Where images are: naming, listing and reading them, without decoding any."""
