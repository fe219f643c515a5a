"""Export a model with the steps around it, so that the work directory answers a task."""

from mmrewrite.deploy.tasks.base import SourcedTask, TaskPart, find_task

__all__ = ["SourcedTask", "TaskPart", "find_task"]
