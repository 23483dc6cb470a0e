"""Computing once what the rows of a batch have in common. The decoder runs on their tree; all else sees the rows."""
