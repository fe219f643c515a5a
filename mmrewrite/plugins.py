"""What a plugin needs beyond `mmrewrite`, to add a backend or to support a model library."""

from typing import TYPE_CHECKING

from mmrewrite.core.lazy import import_on_use

if TYPE_CHECKING:
    from mmrewrite.backends.base import (
        Artifact,
        Backend,
        BuildOptions,
        NotRunnable,
        Session,
        register_backend,
    )
    from mmrewrite.capture.captured import Captured
    from mmrewrite.capture.sizes.derived_sizes import derived_size, example_of, untraced
    from mmrewrite.checking.lazy_attributes import register_lazy_attributes
    from mmrewrite.core.conditions import Checker
    from mmrewrite.core.sections import add_note
    from mmrewrite.deploy.sources.base import (
        Example,
        ModelRequest,
        SourcedModel,
        import_library,
        register_model_source,
    )
    from mmrewrite.deploy.sources.factories import read_model_config
    from mmrewrite.deploy.sources.images import batch_images
    from mmrewrite.deploy.tasks.base import SourcedTask, TaskPart
    from mmrewrite.deploy.tasks.images.steps import ImageSteps
    from mmrewrite.deploy.tasks.images.tasks import ImageClassifier, ImageSegmenter, ObjectDetector
    from mmrewrite.errors import did_you_mean, summarize
    from mmrewrite.rules.conditions import overridden_targets, replaces
    from mmrewrite.rules.operators.common import static
    from mmrewrite.runtime.tasks.audio import read_audio
    from mmrewrite.runtime.tasks.base import Task, TaskFiles, register_task
    from mmrewrite.runtime.tasks.classification import ranked
    from mmrewrite.runtime.tasks.images import open_image

__all__ = [
    "Artifact",
    "Backend",
    "BuildOptions",
    "Captured",
    "Checker",
    "Example",
    "ImageClassifier",
    "ImageSegmenter",
    "ImageSteps",
    "ModelRequest",
    "NotRunnable",
    "ObjectDetector",
    "Session",
    "SourcedModel",
    "SourcedTask",
    "Task",
    "TaskFiles",
    "TaskPart",
    "add_note",
    "batch_images",
    "derived_size",
    "did_you_mean",
    "example_of",
    "import_library",
    "open_image",
    "overridden_targets",
    "ranked",
    "read_audio",
    "read_model_config",
    "register_backend",
    "register_lazy_attributes",
    "register_model_source",
    "register_task",
    "replaces",
    "static",
    "summarize",
    "untraced",
]

import_on_use(globals())  # so that a backend's files can be run without torch
