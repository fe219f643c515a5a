"""Exports that overlap in threads leave the process as they found it."""

import contextlib
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

import mmrewrite
from mmrewrite.torch_compat.precision import in_full_precision
from mmrewrite.torch_compat.quiet import quiet_libraries


def process_state():
    return {
        "tf32": (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.conv.fp32_precision),
        "warnings": list(warnings.filters),
        "logging": list(logging.getLogger("torch.onnx").filters),
        "streams": (sys.stdout, sys.stderr),
        "flags": (torch.compiler.is_compiling(), torch.onnx.is_in_onnx_export()),
        "builtins": (min, max),
    }


def test_the_first_block_may_end_before_the_second():
    before = process_state()
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    for stack in (first, second):
        stack.enter_context(in_full_precision())
        stack.enter_context(quiet_libraries())
    first.close()
    assert not torch.backends.cudnn.allow_tf32
    second.close()
    assert process_state() == before


def test_exports_in_threads(tmp_path):
    configs = [None, {"onnx_config": {"opset_version": 17}}] * 2
    start = threading.Barrier(len(configs))

    def export(number, wait=start.wait):
        model, x, folder = torch.nn.Linear(3, 2), torch.randn(4, 3), tmp_path / str(number)
        wait()
        options = {"cfg": configs[number], "dynamic_axes": [{0: "rows"}], "check": False}
        mmrewrite.export(model, (x,), work_dir=folder, **options)
        return model, folder

    for number in (0, 1):  # importing a library may add a filter for good
        export(number, wait=tuple)
    before = process_state()
    with ThreadPoolExecutor(len(configs)) as pool:
        results = list(pool.map(export, range(len(configs))))
    assert process_state() == before
    for model, folder in results:
        x = torch.randn(7, 3)
        torch.testing.assert_close(mmrewrite.load(folder)(x), model(x))
