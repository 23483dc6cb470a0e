"""Layers other than attention that need more than their own tokens, or less memory."""
