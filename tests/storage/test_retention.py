"""What may be pruned, over seeded random series."""

from hypothesis import given
from hypothesis import strategies as st

from kfp_trainjob.storage.checkpoints.retention import SaveStatus, prunable
from kfp_trainjob.storage.checkpoints.series import Entry

ENTRIES = st.builds(Entry, st.integers(1, 3), st.integers(0, 6))
SCORES, DIRECTIONS = st.none() | st.integers(0, 3), st.none() | st.booleans()
STANDINGS = st.builds(SaveStatus, st.just("committed"), SCORES, DIRECTIONS) | st.builds(
    SaveStatus, st.sampled_from(["unfinished", "damaged", "newer"])
)


@given(st.dictionaries(ENTRIES, STANDINGS), st.sets(ENTRIES), st.integers(1, 3), st.integers(1, 3))
def test_the_last_good_the_best_and_what_may_be_under_way_stay(statuses, rotten, keep, live):
    doomed = set(prunable(statuses, keep, live, lambda entry: entry not in rotten))
    good = sorted(e for e, s in statuses.items() if s.state == "committed" and e not in rotten)
    own = [entry for entry in good if entry.generation <= live]
    scores = {e: statuses[e].score for e in good if statuses[e].score is not None}
    said = {s.higher_is_better for s in statuses.values() if s.score is not None}
    extremes = [max] if said == {True} else [min] if said == {False} else [min, max]

    assert not doomed & set(good[-keep:])
    for extreme in extremes if scores else ():
        assert extreme(scores.values()) in [s for e, s in scores.items() if e not in doomed]
    assert len(set(own) - doomed) <= keep + len(extremes)
    for entry in doomed:
        assert entry.generation <= live
        assert statuses[entry].state != "newer"
        assert entry.generation < live or entry != max(statuses)
