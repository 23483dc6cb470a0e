"""Attention across ranks: the ring, the Ulysses exchange around it, and their gradients."""
