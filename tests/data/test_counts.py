"""Every form of a corpus gives the same counts, and a slip in any is named."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from emvb.data.counts import as_corpus
from emvb.errors import InputError

WORDS = ["ant", "bee", "time", "word"]
COUNTS = np.array([[2, 0, 1, 0], [0, 0, 0, 0], [0, 3, 0, 1], [1, 1, 1, 4]])
WIDE = pd.DataFrame(COUNTS, columns=WORDS)
LONG = WIDE.assign(doc=list("zyxw")).melt("doc", var_name="term", value_name="n")
LISTS = [list(np.repeat(WORDS, row)) for row in COUNTS]


def dense(corpus):
    table = np.zeros((len(corpus.lengths), len(corpus.vocabulary)))
    documents = np.repeat(np.arange(len(table)), corpus.lengths)
    np.add.at(table, (documents, corpus.values[:, 0].astype(int)), corpus.values[:, 1])
    return table


@pytest.mark.parametrize(
    ("source", "roles"),
    [
        (COUNTS, {}),
        (COUNTS.astype(np.float32), {}),
        (COUNTS.tolist(), {}),
        (sparse.csr_matrix(COUNTS), {}),
        (sparse.csc_array(COUNTS.astype(np.uint8)), {}),
        (sparse.dok_array(COUNTS), {}),
        (WIDE, {}),
        (WIDE.replace(0, np.nan), {}),
        (WIDE.assign(id=[7, 8, 9, 3], document=range(4), title=list("abcd")), {}),
        (WIDE.assign(year=2000), {"columns": WORDS}),
        (LONG, {"sequence": "doc"}),
        (LONG[["n", "doc", "term"]], {"sequence": "doc"}),
        (LONG, {"sequence": "doc", "columns": ["term"], "weights": "n"}),
        (pd.concat([LONG.assign(n=LONG.n // 2), LONG.assign(n=-(-LONG.n // 2))]), {"sequence": 0}),
        (LISTS, {}),
        (pd.Series(LISTS, index=[9, 8, 7, 6]), {}),
    ],
)
def test_every_form_gives_the_same_counts(source, roles):
    corpus = as_corpus(source, **roles)
    assert_array_equal(dense(corpus), COUNTS)
    assert corpus.n == COUNTS.sum()
    assert corpus.vocabulary in (tuple(WORDS), ("0", "1", "2", "3"))


def test_left_out_columns_and_empty_cells_are_noted():
    notes = " ".join(as_corpus(WIDE.replace(3, np.nan).assign(id=range(4), doc=range(4))).notes)
    assert all(part in notes for part in ("'id'", "'doc'", "1 empty cell"))


def test_a_huge_sparse_matrix_stays_sparse():
    matrix = sparse.coo_array(([1, 2], ([0, 199_999], [5, 299_999])), shape=(200_000, 300_000))
    corpus = as_corpus(matrix)
    assert (len(corpus), corpus.n) == (200_000, 3)


def test_numbered_words_keep_their_numbers():
    rows = {"doc": [1, 1, 2], "word": [0, 4, 4]}
    assert_array_equal(dense(as_corpus(rows, sequence="doc")), [[1, 0, 0, 0, 1], [0, 0, 0, 0, 1]])
    assert as_corpus(rows | {"word": [9000, 80, 80]}, sequence="doc").vocabulary == ("80", "9000")


def test_new_documents_are_matched_by_name_or_else_by_position():
    like = ("word", "occurrences"), tuple(WORDS)
    for source in (WIDE[WORDS[::-1]], COUNTS, LISTS):
        assert_array_equal(dense(as_corpus(source, like=like)), COUNTS)
    assert as_corpus([["bee", "cow"]], like=like).vocabulary == (*WORDS, "cow")
    with pytest.raises(InputError, match="fitted to 4 words, but the new data have 3"):
        as_corpus(COUNTS[:, :3], like=like)


@pytest.mark.parametrize(
    ("source", "roles", "message"),
    [
        (WIDE.replace(3, -1), {}, "row 3, column 'bee' holds -1"),
        (WIDE.replace(4, 2.5), {}, "row 4, column 'word' holds 2.5"),
        (sparse.csr_array(COUNTS / 2), {}, "row 1, column '2' holds 0.5.*tf-idf"),
        (np.where(COUNTS == 4, np.inf, COUNTS), {}, "row 4, column '3' holds inf"),
        (sparse.csr_array(COUNTS * 1j), {}, "Complex"),
        (LONG.replace(3, 0.5), {"sequence": "doc"}, "row 7, column 'n' holds 0.5"),
        (LONG, {}, "--sequence doc"),
        (LONG.set_axis(["a", "b", "c"], axis=1), {}, "--sequence"),
        (LONG.assign(more=1), {"sequence": "doc"}, "3 columns are left"),
        ({"doc": [1, 2], "word": [0.5, 1]}, {"sequence": "doc"}, "text or a whole number"),
        ([[0, 1, 3, 3], [1, 2]], {}, "numbered words into strings"),
        ([[(0, 1), (3, 2)], [(1, 1), (2, 2)]], {}, "or pass a sparse matrix"),
        (["the cat", "a dog"], {}, "split each text"),
        (sparse.csr_array(COUNTS), {"weights": [1, 2]}, "2 values, but the data have 4 rows"),
        (sparse.csr_array((0, 3)), {}, "shape"),
    ],
)
def test_slips_are_named(source, roles, message):
    with pytest.raises(InputError, match=message):
        as_corpus(source, **roles)
