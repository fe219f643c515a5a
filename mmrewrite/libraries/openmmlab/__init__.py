"""OpenMMLab: the model source `mmengine:CONFIG`, its tasks, and mmcv's operators."""

from mmrewrite.libraries.openmmlab.imports import import_codebase

__all__ = ["import_codebase"]
