"""Longer sequences on one device: what a step saves, where it waits, and how much that is."""
