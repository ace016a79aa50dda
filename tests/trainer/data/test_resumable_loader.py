"""The order of the data, across stops and other numbers of ranks."""

import collections
import itertools

import numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, TensorDataset

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.trainer import ResumableLoader
from kfp_trainjob.trainer.checkpoint.tensors.shards import Box
from kfp_trainjob.trainer.data.record_dataset import RecordDataset
from messages import refused


class Ragged(RecordDataset):
    def __init__(self, size):
        self._rows, self.lengths = range(size), numpy.arange(size)

    def __getitem__(self, row):
        return [row]


def loaders(size, batch_size, ranks, state=None, ragged=False):
    data = Ragged(size) if ragged else TensorDataset(torch.arange(size))
    made = [ResumableLoader(data, batch_size, epochs=2, seed=3) for _ in range(ranks)]
    for rank, loader in enumerate(made):
        loader._position.rank, loader._position.ranks = rank, ranks
        if state:
            loader.load_state_dict(state)
    return made


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 4))
def test_the_order_is_that_of_a_distributed_sampler(size, batch_size, ranks):
    for rank, loader in enumerate(loaders(size, batch_size, ranks)):
        sampler, expected = DistributedSampler(range(size), ranks, rank, seed=3), []
        for epoch in range(2):
            sampler.set_epoch(epoch)
            expected += [rows.tolist() for rows in torch.tensor(list(sampler)).split(batch_size)]
        assert [batch[0].tolist() for batch in loader] == expected
        assert len(loader) == len(expected)


@given(st.integers(1, 30), st.lists(st.tuples(*[st.integers(1, 4)] * 3), max_size=4), st.booleans())
def test_no_example_is_skipped_however_the_job_is_resized(size, stages, ragged):
    seen, state = collections.defaultdict(list), None
    for batch_size, ranks, steps in [*stages, (2, 3, None)]:
        group = loaders(size, batch_size, ranks, state, ragged)
        for batches in itertools.islice(zip(*group, strict=True), steps):
            assert len({len(batch[0]) for batch in batches}) == 1
            seen[group[0].epoch] += [row for batch in batches for row in batch[0].tolist()]
        state = group[0].state_dict()
    assert [set(rows) for rows in seen.values()] == [set(range(size))] * 2
    assert all(len(rows) < size + 4 for rows in seen.values())


def test_texts_of_similar_length_share_a_batch_and_the_batches_come_in_any_order():
    (loader,) = loaders(1001, 8, 1, ragged=True)
    batches = [batch[0] for batch in itertools.islice(loader, 126)]
    assert sorted(torch.cat(batches).tolist()) == list(range(1001))
    padded = sum(len(batch) * batch.max() for batch in batches)
    assert padded < 1.1 * sum(range(1001))  # At random it is 1.8 times.
    longest = torch.stack([batch.max() for batch in batches])
    assert 0.35 < (longest[1:] > longest[:-1]).float().mean() < 0.65


def test_short_batches_can_be_dropped_and_a_second_pass_is_refused():
    loader = ResumableLoader(range(5), 2, epochs=2, drop_last=True)
    seen = [(len(batch), loader.epoch, loader.ends_epoch) for batch in loader]
    assert seen == [(2, epoch, last) for epoch in (0, 1) for last in (False, True)]
    with refused(UsageError, "ResumableLoader", "epochs="):
        next(iter(loader))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, row):
        return row + torch.rand(())


def test_what_workers_draw_is_the_same_after_a_resume_and_costs_the_loop_no_draw():
    first, second = (ResumableLoader(Noisy(), 2, epochs=2, workers=n) for n in (2, 1))
    before, batches = torch.get_rng_state(), iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat(list(batches)), torch.cat(list(second)))
    assert torch.equal(torch.get_rng_state(), before)


SPANS = st.tuples(st.integers(0, 5), st.integers(0, 5))


@given(*[st.builds(Box, SPANS, SPANS)] * 2)
def test_two_boxes_share_the_cells_that_both_hold(first, second):
    grid = torch.zeros(10, 10)
    for box in (first, second):
        grid[box.within(Box.whole(grid.shape))] += 1
    common = first.overlap(second)
    assert (
        common.volume
        == (grid == 2).sum()
        == (grid[common.within(Box.whole(grid.shape))] == 2).sum()
    )
