from hypothesis import given, settings
from hypothesis import strategies as st

from mmrewrite import ConfigError
from mmrewrite.deploy.partition.config import parse_partition

PIECES = ["neck", ".", "0", "-1", "[", "]", "[2]", ":", ":input", ":output", " ", "\n", "٣", "²"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
PLACES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=1),
    max_leaves=3,
)


def starts_of(start):
    return parse_partition({"partition_cfg": [{"start": start}]})[0].start


@settings(max_examples=400, derandomize=True, deadline=None)
@given(PLACES)
def test_a_cut_point_reads_back_as_written_or_is_refused_clearly(start):
    try:
        places = starts_of(start)
    except ConfigError as error:
        assert "partition_cfg[0].start" in str(error)
        return
    for place in places:
        assert not place.name or starts_of(str(place)) == (place,)
