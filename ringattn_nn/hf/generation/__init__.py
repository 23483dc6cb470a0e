"""Generating over a cache that is sharded by token."""
