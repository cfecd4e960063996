import math
from dataclasses import replace

import pytest

from splitserve.tools.quality.gate import Comparison, Divergence, Retrieval, Thresholds, judge

LIMITS = Thresholds(max_kl=0.02, min_agreement=0.9, max_retrieval_drop=0.1)
AT_THE_LIMITS = Divergence(
    min_prompt_tokens=600,
    max_prompt_tokens=1000,
    prompts=1,
    tokens=50,
    mean_kl=0.02,
    p99_kl=1,
    max_kl=1,
    worst_line=1,
    agreement=0.9,
)


def verdict(found=((18, 16),), overall=AT_THE_LIMITS, **long):
    comparison = Comparison(
        settings={},
        broken_tokens={},
        overall=overall,
        by_length=[AT_THE_LIMITS, replace(AT_THE_LIMITS, **long)],
        retrieval=[
            Retrieval(context_tokens=1000 * n, trials=20, baseline=[first], candidate=[second])
            for n, (first, second) in enumerate(found, 1)
        ],
        warnings=[],
    )
    return judge(comparison, LIMITS)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (
            {"mean_kl": 0.021},
            "mean KL is 0.021 on prompts of 600 to 1,000 tokens; --max-kl is 0.02",
        ),
        ({"mean_kl": math.nan}, "mean KL is nan on prompts"),
        ({"agreement": 0.88}, "agreement is 0.880 on prompts of 600 to 1,000 tokens"),
        ({"overall": replace(AT_THE_LIMITS, tokens=2, agreement=0.5)}, "agreement is 0.500 over"),
        ({"found": [(10, 20), (18, 15)]}, "retrieval drops by 0.15 at 2,000 tokens"),
    ],
)
def test_one_figure_beyond_its_threshold_fails(change, reason):
    assert verdict() == ("pass", [])
    outcome, (given,) = verdict(**change)
    assert outcome == "fail"
    assert given.startswith(reason)


def test_the_agreement_of_a_few_tokens_does_not_decide():
    assert verdict(tokens=49, agreement=0.5) == ("pass", [])


def test_retrieval_that_could_show_nothing_does_not_pass():
    assert verdict([(0, 0), (0, 1)])[0] == "inconclusive"
    assert verdict([(0, 0)], mean_kl=1)[0] == "fail"
    assert verdict([(0, 0), (1, 1)])[0] == verdict([])[0] == "pass"
