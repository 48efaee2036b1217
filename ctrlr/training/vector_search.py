"""The search for a factorization machine's rate, penalty, first length and size."""

from ctrlr.optim.search import Candidate, Ladder, Search, scaled

# Vectors start near 0, and under a low rate or a high penalty they stay there. All such settings
# give the same loss, so a climb could not leave them: it starts from the best of these.
_STARTS = (
    {"factor_lr": 0.05, "factor_l2_sum": 100.0, "factor_init": 0.03},
    {"factor_lr": 0.1, "factor_l2_sum": 16.0, "factor_init": 0.03},
    {"factor_lr": 0.2, "factor_l2_sum": 4.0, "factor_init": 0.1},
    {"factor_lr": 0.4, "factor_l2_sum": 1.0, "factor_init": 0.1},
)
_CLIMBS = {"factor_init": 3.0, "factor_lr": 2.0, "factor_l2_sum": 2.5}
_GAIN_FOR_SIZE = 1e-3  # of the loss, since longer vectors cost time and memory
_EARLY_HARM = 2e-3


def search_vectors(search: Search, picked: Candidate, judges: int, more_rows: bool) -> Candidate:
    """Only the options that `picked` has are open. `more_rows` follow the `judges`."""
    gain = max(3e-4, 10 / judges)  # a few nats in all may be luck
    starts = [picked | {name: start[name] for name in start.keys() & picked} for start in _STARTS]
    best = search.first_good(starts, gain)
    for _ in range(2):
        before = best
        for name, factor in _CLIMBS.items():
            best = search.climb_option(best, name, factor, 2, gain, gain)
        if "factors" in best:
            longer = [best | {"factors": best["factors"] * times} for times in (2, 4)]
            best = search.climb(best, Ladder(longer, max(gain, _GAIN_FOR_SIZE)))
        if best.get("factors") == before.get("factors"):
            break
    if more_rows and "factor_lr" in best:
        # A higher rate pays off late, so it need only do no clear harm early.
        best = search.climb(best, Ladder(scaled(best, {"factor_lr"}, [1.6]), -_EARLY_HARM))
    return best
