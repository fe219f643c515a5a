from mmrewrite.libraries.openmmlab.imports import import_codebase

__all__ = ["import_codebase"]
