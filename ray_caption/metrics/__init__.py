"""Caption scores, through pycocoevalcap."""
