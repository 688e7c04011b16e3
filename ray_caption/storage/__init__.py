"""Local and S3 files, and the formats stored in them."""
