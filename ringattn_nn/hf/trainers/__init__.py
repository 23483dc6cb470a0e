"""Trainers and loaders in which a sequence-parallel group acts as one process."""
