"""Experiments that show whether a model can be sharded."""
