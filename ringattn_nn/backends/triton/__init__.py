"""The "triton" backend: the kernel contract for any GPU that Triton supports. See docs/triton.md."""
