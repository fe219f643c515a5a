import pytest

import mmrewrite
from mmrewrite.backend_contract import BackendContract


class TestOnnxRuntime(BackendContract):
    backend = "onnxruntime"


class TestOpenVino(BackendContract):
    backend = "openvino"


class TestNcnn(BackendContract):
    backend = "ncnn"


class TestLiteRt(BackendContract):
    backend = "litert"
    dynamic = False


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

    def test_a_program_opens_only_when_trusted(self, deployed, recwarn):
        assert callable(mmrewrite.load(deployed.work_dir))
        is_engine = deployed.files[0].suffix == ".engine"
        assert any("trust_code" in str(each.message) for each in recwarn) == is_engine
