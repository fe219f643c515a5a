import pytest

from mmrewrite import ExportError
from mmrewrite.core.moved_names import explaining_moved_names


def run(code, module):
    with explaining_moved_names():
        exec(f'"""Keep a cache true."""\nimport torch\n{code}', {"__name__": module})


@pytest.mark.parametrize(
    "code",
    [
        "from torch._guards import _gone",
        "import torch._gone",
        "torch._gone",
        "torch._C._gone()",
        "torch.Tensor._gone",
        "try:\n torch._C._gone\nexcept Exception as e:\n raise ValueError('wrapped') from e",
    ],
)
def test_a_moved_name_is_reported_with_its_feature(code):
    with pytest.raises(ExportError, match=r"version of torch .*_gone.*Keep a cache true"):
        run(code, "mmrewrite.torch_compat.cache")


@pytest.mark.parametrize(
    ("code", "module"), [("torch._gone", "user"), ("[].gone", "mmrewrite.torch_compat.cache")]
)
def test_other_errors_are_left_alone(code, module):
    with pytest.raises(AttributeError):
        run(code, module)
