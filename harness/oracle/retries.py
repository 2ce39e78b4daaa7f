"""Telling bad luck from a fault, by judging again."""

from collections.abc import Callable, Mapping

from quantcheck.harness.oracle.verdict import Verdict

# Many draws make the limits of stochastic rounding tight. Two still show a gross fault.
MANY_DRAWS, FEW_DRAWS = 24, 2
# A fresh seed clears unlucky lines far sooner than a search, so the first attempts make none.
HASTY_ATTEMPTS = 2
# Each of a tensor's hundreds of rows can be unlucky, so they get more chances than the whole.
_RETRIES, _RETRIES_FOR_LINES = 2, 5


def retried(
    verdicts: Mapping[str, Verdict], again: Callable[[int], Mapping[str, Verdict]]
) -> dict[str, Verdict]:
    """What is left of their tentative problems. `again` judges other inputs for each attempt."""
    left = dict(verdicts)
    for attempt in range(1, _RETRIES_FOR_LINES + 1):
        doubtful = [
            name
            for name, verdict in left.items()
            if verdict.tentative and (verdict.suspects or attempt <= _RETRIES)
        ]
        if doubtful:
            fresh = again(attempt)
            left |= {name: left[name].retried(fresh[name]) for name in doubtful}
    return left
