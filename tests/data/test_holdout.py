from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from fdnn.data.holdout import split_pairs


def make_rows(labels):
    return [{"photo": {"bytes": str(photo).encode(), "path": None}, "style": style} for photo, style in labels]


@given(photo_count=st.integers(5, 60), style_count=st.integers(1, 4), layout=st.sampled_from(["photo", "style", "own"]))
def test_split_pairs_shares_no_photo_and_validates_every_style(photo_count, style_count, layout):
    labels = list(product(range(photo_count), range(style_count)))
    if layout == "style":
        labels.sort(key=lambda label: label[1])
    elif layout == "own":  # each style has its own photos
        labels = [(index, style) for index, (_, style) in enumerate(labels)]
    train, validation = split_pairs(make_rows(labels))
    assert sorted(train + validation) == list(range(len(labels))) and len(validation) <= len(labels) / 5
    assert {labels[index][0] for index in train}.isdisjoint(labels[index][0] for index in validation)
    assert {labels[index][1] for index in validation[:style_count]} == set(range(style_count))
