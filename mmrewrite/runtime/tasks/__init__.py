"""Tasks: from a photo, a text or a recording to plain data, with a work directory alone."""

from mmrewrite.runtime.tasks.base import Task, TaskFiles, register_task
from mmrewrite.runtime.tasks.loading import load_task

__all__ = ["Task", "TaskFiles", "load_task", "register_task"]
