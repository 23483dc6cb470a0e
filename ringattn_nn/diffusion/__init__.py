"""Sequence parallelism for diffusers' transformers. See docs/diffusion.md."""

try:
    import diffusers  # noqa: F401
except ImportError as error:
    raise ImportError("ringattn_nn.diffusion needs diffusers: pip install 'ringattn_nn[diffusers]'") from error

from ringattn_nn.diffusion.adapter import disable, enable
from ringattn_nn.diffusion.verification import verify

__all__ = ["disable", "enable", "verify"]
