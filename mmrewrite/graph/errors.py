"""The error of tracing and editing."""

from mmrewrite.errors import ExportError


class GraphError(ExportError):
    """A model can't be traced, an edit is refused, or a traced module can't serve a call."""
