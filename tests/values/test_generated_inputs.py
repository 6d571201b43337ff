import numpy as np
import pytest

import bringup
from bringup.graph import load
from bringup.values.generate import InputGenerator
from tests.support.models import text_model

LOOKUP = """g (int64[B,T] ids, int64[B,T] attention_mask) => (float[B,T] y) <float[5] table = {1,2,3,4,5}> {
    found = Gather(table, ids)  mask = Cast<to=1>(attention_mask)  y = Mul(found, mask) }"""


def generate(text, seed=0, dims=None):
    generator = InputGenerator(load(text_model(text)), dims or {}, {})
    return generator.make(*next(generator.recipes()), seed).feeds


def test_ids_stay_in_their_table_and_masks_have_both_values():
    feeds = generate(LOOKUP, dims={"T": 50})
    assert set(np.unique(feeds["ids"])) == {0, 1, 2, 3, 4}
    assert set(np.unique(feeds["attention_mask"])) == {0, 1}


def test_the_seed_decides_the_values():
    first, again, other = (generate(LOOKUP, seed)["ids"].tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_dimensions_are_distinct_unless_they_must_be_equal():
    feeds = generate("g (float[?,?] x, float[?,?] a) => (float[?,?] y) { y = MatMul(x, a) }")
    (rows, inner), (other, columns) = feeds["x"].shape, feeds["a"].shape
    assert inner == other
    assert len({1, rows, inner, columns}) == 4


def test_what_was_chosen_is_said():
    assert "ids int64[3,9] ids under 5" in bringup.check(text_model(LOOKUP), shapes={"ids": (3, 9)}).notes[0]


def test_an_input_that_cannot_be_guessed_is_asked_for():
    model = text_model(
        "g (float[11,13] x, int64[2] target) => (float[?,?] y) { t = Abs(target) y = Reshape(x, t) }"
    )
    with pytest.raises(bringup.InputError, match="Supply 'target' with --inputs"):
        bringup.check(model)
