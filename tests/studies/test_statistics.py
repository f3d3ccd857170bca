import pytest
from scipy import stats

from orthoattn.studies.statistics import Interval, overall, paired, verdict

FIRST, SECOND = [10.2, 20.5, 30.3, 40.6], [10.0, 20.0, 30.0, 40.0]


def test_a_paired_interval_is_that_of_scipys_paired_test():
    expected = stats.ttest_rel(FIRST, SECOND).confidence_interval(0.95)
    assert paired(FIRST, SECOND, relative=False) == pytest.approx((0.4, *expected))
    assert paired(FIRST, SECOND, relative=True) == pytest.approx([x / 25 for x in (0.4, *expected)])


def test_a_seed_that_diverged_is_not_quietly_left_out():
    found = paired([None, *FIRST[1:]], SECOND, relative=False)
    assert (found, verdict(found, None, 1)) == (None, "inconclusive")


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ((None, 3.5), "supported"),
        ((0, None), "supported"),
        ((None, 2.5), "inconclusive"),
        ((1.5, 5), "inconclusive"),
        ((None, 0.5), "refuted"),
        ((4, 5), "refuted"),
    ],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(bounds, expected):
    assert verdict(Interval(2, 1, 3), *bounds) == expected


def test_a_study_is_supported_only_if_every_claim_that_counts_is():
    assert overall(["supported", "left out"]) == "supported"
    assert overall(["supported", "inconclusive"]) == overall(["left out"]) == "inconclusive"
    assert overall(["supported", "inconclusive", "refuted"]) == "refuted"
