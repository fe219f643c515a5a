"""What the operator becomes on each backend."""

import torch

from mmrewrite import SYMBOLICS_REGISTER

OPERATOR = {"func_name": "softclip::softclip", "arg_descriptors": ["v", "f"]}


@SYMBOLICS_REGISTER.register_symbolic(**OPERATOR, backend="onnxruntime")
@SYMBOLICS_REGISTER.register_symbolic(**OPERATOR, backend="openvino")
def softclip_from_tanh(symbolic_wrapper, g, x, limit):
    """These runtimes have no such node, so spell it in standard ones."""
    bound = g.op("CastLike", g.op("Constant", value_t=torch.tensor(limit)), x)
    return g.op("Mul", bound, g.op("Tanh", g.op("Div", x, bound)))


@SYMBOLICS_REGISTER.register_symbolic(**OPERATOR, backend="reference")
def softclip_as_node(symbolic_wrapper, g, x, limit):
    """The plugin's own backend has a kernel for it."""
    return g.op("softclip::SoftClip", x, limit_f=limit)
