"""What the backends that run PyTorch's own operators share."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mmrewrite.backends.base import Artifact, NotRunnable, Session
from mmrewrite.core.sections import Section, add_note, add_section

if TYPE_CHECKING:
    import torch

    from mmrewrite.capture.captured import Captured

_OWN_LIBRARIES = ("aten", "prim", "prims", "higher_order", "quantized")


def why_no_torchscript(backend: str) -> str | None:
    import torch

    if all(hasattr(getattr(torch, "jit", None), name) for name in ("trace", "load")):
        return None
    return (
        f"The {backend} backend needs TorchScript, which torch {torch.__version__} no longer has. "
        'Choose another backend, or: pip install "torch<2.15"'
    )


def operator_libraries(operators: Iterable[str]) -> list[str]:
    """Of operators named `library::name` or `library.name`, those that torch itself lacks."""
    names = {".".join(name.replace("::", ".").split(".")[:2]) for name in operators}
    return sorted(n for n in names if "." in n and n.partition(".")[0] not in _OWN_LIBRARIES)


def import_operators(artifact: Artifact) -> None:
    """A file holds only the names of custom operators. Their kernels must be in the process."""
    import torch

    for operator in artifact.settings.get("operators", ()):
        library, _, name = operator.partition(".")
        if library == "torchvision":
            importlib.import_module(library)
        if not hasattr(getattr(torch.ops, library), name):
            raise NotRunnable(
                f"The file calls the custom operator {library}::{name}. Import the package that "
                "defines it before load()."
            )


def report_integer_layers(runtime: str, count: int, quantized: int) -> None:
    """Say in the report how many of the quantized layers run in integer kernels."""
    text = f"{count} of the {quantized} quantized layers run in {runtime}'s integer kernels."
    if count < quantized:
        add_note(f"{text} It has none for the others, which compute the same in float.")
    else:
        add_section(Section("Integer kernels", [text]))


def device_of(captured: Captured, weights: Iterable[torch.Tensor]) -> str:
    """The device that the example or the weights are on, if that is not the CPU."""
    tensors = (*captured.example, *weights)
    return next((str(tensor.device) for tensor in tensors if tensor.device.type != "cpu"), "cpu")


def usable_device(name: str) -> torch.device:
    import torch

    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise NotRunnable(f"It was exported for {device}, which this machine lacks.")
    return device


def torch_session(
    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]],
    device: torch.device,
    threads: int | None,
) -> Session:
    """torch's thread count belongs to the process, so it is changed only for the call."""
    import torch

    from mmrewrite.torch_compat.precision import in_full_precision

    precision: Any = in_full_precision if device.type == "cuda" else contextlib.nullcontext

    def copy_of(array: Any) -> torch.Tensor:
        """An empty array may have strides of 0, on which ExecuTorch aborts."""
        tensor = torch.tensor(array, device=device)
        return tensor if array.size else tensor.new_empty(array.shape)

    def session(arrays: Sequence[Any]) -> list[Any]:
        before = torch.get_num_threads()
        changes = threads not in (None, before)
        try:
            if changes:
                torch.set_num_threads(threads or before)
            with torch.no_grad(), precision():  # on copies, as a model may write to its inputs
                outputs = run(list(map(copy_of, arrays)))
            return [output.numpy(force=True).copy() for output in outputs]
        finally:
            if changes:
                torch.set_num_threads(before)

    return session
