"""The names that rewritten text uses, as `_flow.NAME`."""

# ruff: noqa: F401

from mmrewrite.capture.control_flow.runtime.branching import branch
from mmrewrite.capture.control_flow.runtime.builtins import (
    all_,
    all_of,
    and_,
    any_,
    any_of,
    append_at,
    bool_,
    compare,
    construct,
    enumerate_,
    extend,
    len_,
    list_,
    or_,
    pick,
    range_,
    repeated,
    reversed_,
    spliced,
    sum_,
    tolist,
    tuple_,
    unzip,
    with_bools,
    zip_,
)
from mmrewrite.capture.control_flow.runtime.conditions import expect, not_
from mmrewrite.capture.control_flow.runtime.indexing import as_index
from mmrewrite.capture.control_flow.runtime.looping import collect, for_, while_
from mmrewrite.capture.control_flow.runtime.ordering import first_few, max_, min_, sort, sorted_
from mmrewrite.capture.control_flow.runtime.splitting import receive, split
