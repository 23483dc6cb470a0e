"""The largest call. With these, positions fit in 32 bits and a GPU's grid holds every row and head."""

MAX_TOKENS, MAX_BATCH, MAX_HEADS = 1 << 28, 65535, 4096
