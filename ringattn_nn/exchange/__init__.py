"""How keys and values travel between ranks: planned, relayed, or by Ulysses' all-to-all."""
