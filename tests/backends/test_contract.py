import pytest

from mmrewrite.backend_contract import BackendContract


class TestOnnxRuntime(BackendContract):
    backend = "onnxruntime"


class TestOpenVino(BackendContract):
    backend = "openvino"


class TestNcnn(BackendContract):
    backend = "ncnn"


class TestExecuTorch(BackendContract):
    backend = "executorch"


class TestTorchScript(BackendContract):
    backend = "torchscript"


@pytest.mark.slow
class TestAotInductor(BackendContract):
    backend = "aotinductor"


@pytest.mark.filterwarnings("ignore:Part of the check could not run")
class TestTensorRt(BackendContract):
    backend = "tensorrt"
