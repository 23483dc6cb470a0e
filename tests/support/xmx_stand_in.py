"""The "xmx" kernels built over a plain C++ stand-in for the matrix unit, so that any CPU can run their tile logic."""

import torch

from ringattn_nn.backends.contract import Backend
from ringattn_nn.backends.library import library_path, open_library
from ringattn_nn.backends.native import NativeBackend
from ringattn_nn.backends.xmx import MAX_HEAD_DIM


class XmxStandIn(NativeBackend):
    name = "xmx-stand-in"
    takes_tile_masks = True

    def load(self):
        return open_library(library_path("xmx_stand_in", "xmx"))

    def why_unsuited(self, device, dtype, head_dim):
        if device.type == "cpu" and dtype in (torch.bfloat16, torch.float16) and head_dim <= MAX_HEAD_DIM:
            return None
        return f"it takes CPU tensors in bfloat16 or float16, with head sizes up to {MAX_HEAD_DIM}"


STAND_INS: list[Backend] = [XmxStandIn()]
