"""Running a transformers model on a shard of the sequence."""
