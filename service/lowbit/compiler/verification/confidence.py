"""One-sided confidence bounds, which say what a figure from a few samples may be on others like them."""

import math

import numpy as np

CONFIDENCE = 0.95
_NORMAL_QUANTILE = 1.645
_MOST_EXACT_FAILURES = 200
_RATIO_STANDARD_ERRORS = 2.5  # Squared errors have a long tail, so the normal quantile would be too few.


def least_share(successes: float, trials: int) -> float:
    """The lower bound on a success rate: Clopper and Pearson's, or Wilson's where they are alike."""
    failures = math.ceil(trials - successes - 1e-9)
    if failures >= trials:
        return 0.0
    if failures > _MOST_EXACT_FAILURES:
        share, z2 = successes / trials, _NORMAL_QUANTILE**2 / trials
        return (share + z2 / 2 - math.sqrt(z2 * share * (1 - share) + z2**2 / 4)) / (1 + z2)
    counts = np.arange(failures + 1)
    log_ways = np.cumsum([0, *np.log((trials - counts[:-1]) / counts[1:])])
    low, high = 0.0, 1.0
    for _ in range(32):
        share = (low + high) / 2
        chance = np.exp(log_ways + counts * math.log1p(-share) + (trials - counts) * math.log(share)).sum()
        low, high = (share, high) if chance < 1 - CONFIDENCE else (low, share)
    return low


def trials_needed(share: float) -> int:
    """The fewest trials that can show this success rate, if none of them fails."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(share)) if share else 1


def greatest_ratio(numerators: np.ndarray, denominators: np.ndarray) -> float:
    """The upper bound on a ratio of sums, given each independent sample's terms."""
    ratio, count = numerators.sum() / denominators.sum(), len(numerators)
    spread = np.linalg.norm((numerators - ratio * denominators) / denominators.sum())
    return float(ratio + _RATIO_STANDARD_ERRORS * spread * math.sqrt(count / max(1, count - 1)))
