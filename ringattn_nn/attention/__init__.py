"""One call of attention: its arguments, its spec, the loop over the ring's steps, and its traced form."""
