import pytest

from jaxsparse.core.errors import InputError
from jaxsparse.models.examples import Example
from jaxsparse.models.labels import class_indices, scores

SENTIMENT = ("NEGATIVE", "POSITIVE")
STARS = ("1", "2", "3", "4", "5")


def labelled(labels):
    return [Example("a", label=label, line=line) for line, label in enumerate(labels, 2)]


@pytest.mark.parametrize(
    ("labels", "names", "classes"),
    [
        (["positive ", "Negative"], SENTIMENT, {0: 1, 1: 0}),
        ([1, "0", "1.0", "0,0", 1.0], SENTIMENT, {0: 1, 1: 0, 2: 1, 3: 0, 4: 1}),
        ([True, "FALSE"], SENTIMENT, {0: 1, 1: 0}),
        ([0, -1, "", None, float("nan"), 1, "-1.0"], SENTIMENT, {0: 0, 5: 1}),
        ([-1, -1], SENTIMENT, {}),
        ([1, "4.0"], STARS, {0: 0, 1: 3}),
        ([0, 4], STARS, {0: 0, 1: 4}),
        ([-1, 1], ("-1", "1"), {0: 0, 1: 1}),
        (["NA", "EU", ""], ("EU", "NA"), {0: 1, 1: 0}),
    ],
)
def test_labels_are_names_or_indices(labels, names, classes):
    assert class_indices(labelled(labels), names) == classes


@pytest.mark.parametrize(
    ("labels", "names", "cause"),
    [
        ([1, 2], SENTIMENT, "line 3 has the label 2. .*0 is NEGATIVE, 1 is POSITIVE"),
        (["positive", "negative", "neutral"], SENTIMENT, 'line 4 has the label "neutral"'),
        ([0.5], SENTIMENT, "line 2 has the label 0.5"),
        ([0, 5, 5], STARS, "line 2 has the label 0"),
        ([-1, 1], SENTIMENT, "-1 may be a class"),
        ([-1, 0, 1], ("bad", "fair", "good"), "-1 may be a class"),
    ],
)
def test_a_label_that_is_no_class_is_named(labels, names, cause):
    with pytest.raises(InputError, match=cause):
        class_indices(labelled(labels), names)


def test_a_score_may_have_a_decimal_comma_unless_that_is_unclear():
    def read(*values):
        return scores([Example("a", score=value) for value in values])

    assert read("3,8", "", "2,333", -1, "\N{MINUS SIGN}2") == {0: 3.8, 2: 2.333, 3: -1, 4: -2}
    for unclear in (["1,234", "5"], ["1,5", "2.5"]):
        with pytest.raises(InputError, match="may or may not be a decimal point"):
            read(*unclear)
    with pytest.raises(InputError, match='example 1 has the score "high", which is no number'):
        read(1, "high")
