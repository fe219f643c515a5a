"""The stages of litert-torch's `convert`, on a program that is captured already.

Importing this changes torch, JAX and litert-torch, so only the converter's own process does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from litert_converter.mlir import passmanager
from litert_converter.mlir._mlir_libs import converter_api_ext as native
from litert_converter.mlir.dialects import stablehlo
from litert_torch import backend, fx_infra
from litert_torch._convert import core
from torch._export import utils as export_utils
from torch.export import ExportedProgram

SIGNATURE = "serving_default"
# How the names of the operations that a file can hold begin.
_WRITTEN = (
    "tfl.",
    "func.",
    "arith.",
    "vhlo.scatter",
    "vhlo.gather",
    "vhlo.reduce_window",
    "vhlo.pad",
)

jax.config.update("jax_enable_x64", False)  # we narrow the program's own tensors too
backend.inline_consts._clamp_inf_values = lambda tensor: tensor  # or -inf is the least float
# Every retracing lists all of torch's operators again, which is half the time for a small model.
export_utils._materialize_cpp_cia_ops = functools.cache(export_utils._materialize_cpp_cia_ops)


def barrier(x: Any) -> Any:
    """As a node's target, an identity that no pass of the converter looks through."""
    return x


backend.lowerings.lower(barrier)(lambda _, x: stablehlo.optimization_barrier([x]))


def has_lowering(operator: object) -> bool:
    """Whether litert-torch can write an operator as StableHLO."""
    return backend.lowerings.lookup(operator) is not None


def to_flatbuffer(
    program: ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    before_lowering: Callable[[ExportedProgram], None],
) -> bytes:
    """Convert a program. `before_lowering` may edit it once it is decomposed for the last time."""
    table = fx_infra.decomp.pre_convert_decomp()
    program = fx_infra.safe_run_decompositions(program, table, can_skip=False)
    context = backend.export_utils.create_ir_context()
    lowered = backend.export.exported_program_to_mlir(
        core._run_convert_passes(program),
        ir_context=context,
        lowering_context_plugins=[backend.inline_consts.InlineConstsContext()],
        _pre_lower_pass=before_lowering,
    )
    native.set_signature(
        lowered.module.operation, signature_name=SIGNATURE, input_names=inputs, output_names=outputs
    )
    module = native.merge_modules([lowered.module])
    config = native.ConvertToTFLConfig()
    config.model_origin_framework = "PYTORCH"
    config.canonicalizing_inf_as_min_max_float = config.enable_x64 = False
    config.qdq_conversion_mode = "DYNAMIC"  # "STATIC" would make the inputs and outputs int8 too
    with context:
        native.run_convert_to_tfl_passes(module, passmanager.PassManager(), config)
        # The barriers are gone now, so what follows from a weight behind one can be folded.
        passmanager.PassManager.parse("builtin.module(canonicalize)").run(module.operation)
    try:
        return bytes(native.export_flatbuffer_to_bytes(module.operation))
    except Exception as error:  # it gives no reason
        left = [op for op in _operations(module) if not op.name.startswith(_WRITTEN)]
        if not left:
            raise
        kinds = dict.fromkeys(op.name.partition(".")[2].removesuffix("_v1") for op in left)
        named = RuntimeError(f"LiteRT has no kernel for {', '.join(kinds)} at that dtype.")
        named.add_note(" ".join(str(op.location) for op in left))
        raise named from error


def _operations(module: Any) -> Iterator[Any]:
    for function in module.body.operations:
        yield from (op.operation for op in function.regions[0].blocks[0].operations)


class Step(NamedTuple):
    """An operator in a file: its kind, its operands' dtypes, and its results' names."""

    kind: str
    dtypes: list[str]
    results: list[str]


def steps_of(interpreter: Any) -> list[Step]:
    """List a file's operators, in the order in which the runtime numbers them."""
    names = {tensor["index"]: tensor["name"] for tensor in interpreter.get_tensor_details()}
    return [
        Step(
            step["op_name"],
            [dtype.__name__ for dtype in step["operand_types"]],
            [names.get(index, "") for index in step["outputs"]],
        )
        for step in interpreter._get_ops_details()
    ]
