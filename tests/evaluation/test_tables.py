import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrewrite.errors import ConfigError
from mmrewrite.evaluation.tables import Table

ROLES = {"text": ("text", "sentence"), "label": ("label",)}
ROWS = [("café, “crème”; 5 €", "a"), ('two\nlines, "quoted"', "b"), ("NA", "a")]


def written(rows, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue()


def read(path, columns=()):
    return [tuple(row.cells.values()) for row in Table(path, ROLES, columns)]


FORMS = {
    **{x: written(ROWS).encode(x) for x in ("utf-8", "utf-8-sig", "utf-16", "cp1252")},
    **{repr(x): written(ROWS, delimiter=x) for x in ";\t|"},
    "crlf": written(ROWS).replace("\n", "\r\n"),
    "cr": written(ROWS).replace("\n", "\r"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "blank rows": written([(), ROWS[0], ("", ""), *ROWS[1:], (), (" ",)]),
    "heading": written(ROWS, (" Sentence ", "LABEL")),
    "title": "sep=;\nReviews, by label\n\n" + written(ROWS, delimiter=";"),
    "index": written([(n, y, x, "") for n, (x, y) in enumerate(ROWS)], ("", "label", "text", "")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_rows(save, form):
    assert read(save("data.csv", FORMS[form])) == ROWS


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.text("aé猫\"',;\t|\n ", min_size=1).map(lambda x: f"<{x}>"), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_comes_back_as_it_was_written(tmp_path_factory, texts, delimiter):
    rows, path = [(text, "a") for text in texts], tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(written(rows, delimiter=delimiter), "utf-8")
    assert read(path) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_is_longer_than_the_part_that_shows_its_encoding(save, encoding):
    rows = [("猫é" * 1001, "a")] * 300
    assert read(save("data.csv", written(rows).encode(encoding))) == rows


def test_quotes_are_plain_characters_in_a_tsv_that_does_not_pair_them(save):
    path = save("dev.tsv", 'text\tlabel\n"Up" is fine\ta\n"open\tb\nlast\ta\n')
    assert read(path) == [('"Up" is fine', "a"), ('"open', "b"), ("last", "a")]


def test_a_bad_row_has_its_line_and_its_problem(save):
    path = save("data.csv", 'text,label\n"a\nb",x\n\nwell, yes,x\nalone\n')
    assert [(row.place[10:], (row.problem or "")[:18]) for row in Table(path, ROLES)] == [
        ("line 2", ""),
        ("line 5", "It has more cells "),
        ("line 6", "Its label is empty"),
    ]


def test_the_users_headings_replace_the_usual_ones(save):
    path = save("data.csv", "text,Satz,Urteil\nno,gut,a\n")
    assert read(path, ["satz", "urteil"]) == [("gut", "a")]
    with pytest.raises(ConfigError, match=r"no column 'Urtel'\. Did you mean 'Urteil'"):
        read(path, ["Satz", "Urtel"])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('text,label\nfine,a\n"open,b\nswallowed,a\n', "line 3, is not CSV"),
        ("good film,a\nbad film,b\n", "no column 'text'.*'good film', 'a'.*--columns"),
        ("", "empty"),
        ("text,label\n\n", "no rows"),
        ("text;label\n Это хороший фильм;a\n".encode("cp1251"), "CSV UTF-8"),
        (b"PK\3\4" + bytes(range(256)), "CSV UTF-8"),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(save, content, said):
    with pytest.raises(ConfigError, match=said):
        read(save("data.csv", content))
