"""Files that hold many images: tar shards, zip archives and Parquet."""
