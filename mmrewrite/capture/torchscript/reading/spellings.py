"""The Python for TorchScript's nodes, by their names without `aten::` or `prim::`.

In a template, {0} is the first input and {all} are all of them. `script` is the module
`primitives`. A node that isn't listed here is a call of its operator.
"""

from __future__ import annotations

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__xor__": "^",
    "__lshift__": "<<", "__rshift__": ">>", "__and__": "&", "__or__": "|",
}  # fmt: skip
_MATH = ("floor", "ceil", "sqrt", "exp", "log10", "sin", "cos", "tan", "tanh", "fabs")
_METHODS = ("extend", "insert", "pop", "clear", "reverse", "remove", "index", "count")
_METHODS_OF_DICTS = ("get", "setdefault", "update", "popitem")

# For an operator on numbers, text, lists and dicts.
ON_PYTHON_VALUES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    **{name: f"math.{name}({{0}})" for name in _MATH},
    **{name: f"{{0}}.{name}({{rest}})" for name in (*_METHODS, *_METHODS_OF_DICTS)},
    **{name: f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
    **{name: f"{name}({{all}})" for name in ("len", "list", "abs", "sum", "any", "all", "dict")},
    **{name: f"{name}({{all}})" for name in ("min", "max", "divmod", "str")},
    "__and__.bool": "{0} and {1}",
    "__or__.bool": "{0} or {1}",
    "__not__": "not {0}",
    "__is__": "{0} is {1}",
    "__isnot__": "{0} is not {1}",
    "__contains__": "{1} in {0}",
    "__getitem__": "{0}[{1}]",
    "slice": "{0}[{1}:{2}:{3}]",
    "copy": "{0}.copy()",
    "sort": "{0}.sort(reverse={1})",
    "sorted": "sorted({0})",
    "neg": "-{0}",
    "pow": "torch.sym_float({0}) ** {1}",
    "pow.int_to_int": "{0} ** {1}",
    "log": "math.log({all})",
    "round": "torch.sym_float(round({0}))",
    "Int": "torch.sym_int({0})",
    "Float": "torch.sym_float({0})",
    "Int.str": "int({0})",
    "Float.str": "float({0})",
    "Bool": "{0} != 0",
    "__range_length": "torch.sym_max(0, -(({0} - {1}) // {2}))",
    "__derive_index": "{1} + {0} * {2}",
    "format": "{0}.format({rest})",
    "type": "{0}.type",
    "_unwrap_optional": "{0}",
    "unchecked_unwrap_optional": "{0}",
    "wait": "{0}",
    "is_grad_enabled": "torch.is_grad_enabled()",
    "set_grad_enabled": "torch.set_grad_enabled({0}) and None",
}

# Statements. Their result, if any, is the list or dict itself.
IN_PLACE = {
    "append": "{0}.append({1})",
    "add_": "{0}.extend({1})",
    "_set_item": "{0}[{1}] = {2}",
    "Delete": "del {0}[{1}]",
}

# For an operator that returns a tensor, and whose first argument is none.
MAKING_TENSORS = {
    "NumToTensor": "script.size_as_tensor({0})",
    "tensor": "torch.tensor({0}, dtype={1}, device={2})",
    "as_tensor": "torch.tensor({0}, dtype={1}, device={2})",
    # As the capture knows these two for lists of dynamic length.
    "cat": "torch.cat({0}, {1})",
    "stack": "torch.stack({0}, {1})",
}

# For an operator whose first argument is a tensor: queries, and the
# functions that capture rules know by their Python names.
ON_TENSORS = {
    **{name: f"{{0}}.{name}" for name in ("device", "data", "requires_grad", "is_cuda", "is_cpu")},
    **{name: f"{{0}}.{name}" for name in ("is_nested", "is_quantized", "is_sparse", "is_meta")},
    **{name: f"{{0}}.{name}({{rest}})" for name in ("dim", "numel", "unbind", "cpu", "unfold")},
    **{name: f"torch.{name}({{all}})" for name in ("equal", "allclose", "narrow")},
    **dict.fromkeys(("size", "shape", "sym_size"), "list({0}.shape)"),
    **dict.fromkeys(("size.int", "sym_size.int"), "{0}.shape[{1}]"),
    **dict.fromkeys(("Int", "IntImplicit"), "torch.sym_int(script.number({0}))"),
    **dict.fromkeys(("Float", "FloatImplicit"), "torch.sym_float(script.number({0}))"),
    **dict.fromkeys(("item", "ScalarImplicit"), "script.number({0})"),
    # The overloads for a number have no translation for a symbolic one.
    **{f"{n}.Scalar": f"{{0}}.{n}({{1}}, alpha={{2}})" for n in ("add", "add_", "sub", "sub_")},
    **{f"{n}.Scalar": f"{{0}}.{n}({{1}})" for n in ("mul", "mul_", "div", "div_")},
    "Bool": "bool({0})",
    "len": "{0}.shape[0]",
    "dtype": "script.to_code({0}.dtype)",
    "layout": "script.to_code({0}.layout)",
    "is_floating_point": "{0}.is_floating_point()",
    "_convolution": "torch.convolution({0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8})",
    # As in a capture of Python, `nn.TransformerEncoder` masks its padding and doesn't drop it.
    "_nested_tensor_from_mask_left_aligned": "False",
    "one_hot": "torch.nn.functional.one_hot({all})",
    "__interpolate": "torch.nn.functional.interpolate({all})",
}

# For a node that has no schema.
STRUCTURAL = {
    "ListConstruct": "[{all}]",
    "TupleIndex": "{0}[{1}]",
    "ModuleContainerIndex": "{0}[{1}]",
    "unchecked_cast": "{0}",
    "CreateObject": "script.Instance()",
    "EnumName": "{0}.name",
    "EnumValue": "{0}.value",
    "tolist": "{0}.tolist()",
    "Print": "None",
    "warn": "None",
}
