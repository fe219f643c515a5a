"""Cut a model into parts that are exported one by one, without an edit to its source.

A survey lists the calls of submodules and marks. A `Part` runs the model's own code between two of
them, so rules, the check and blame treat it like any other model.
"""

from mmrewrite.deploy.partition.cutting import cut

__all__ = ["cut"]
