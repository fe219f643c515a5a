"""torch's switches that let float32 operators compute with fewer bits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from mmrewrite.core.threads import shared


@shared
@contextlib.contextmanager
def in_full_precision() -> Iterator[None]:
    """A GPU's convolutions use TF32 by default, which rounds further than the check allows.

    torch has older switches and newer ones. Reading an older one, as `torch.export` does, raises
    unless the two agree, so both are set.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    newer = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with contextlib.ExitStack() as undo:
        for switch in newer:
            undo.callback(_put_back, switch, switch.fp32_precision)
        with contextlib.suppress(RuntimeError):
            if (products := torch.get_float32_matmul_precision()) != "highest":
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, products)
        undo.callback(torch._C._set_cudnn_allow_tf32, _older_cudnn_switch(cudnn))
        torch._C._set_cudnn_allow_tf32(False)  # the attribute is frozen by torch's test helpers
        for switch in newer:
            if switch.fp32_precision != "none":
                switch.fp32_precision = "ieee"
        yield


def _older_cudnn_switch(cudnn: Any) -> bool:
    """With the newer ones on, it reads as True or raises."""
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32"
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:
        return False


def _put_back(switch: Any, value: str) -> None:
    """A switch at "none" reads as its parent does, and should go on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != value:
        switch.fp32_precision = value
