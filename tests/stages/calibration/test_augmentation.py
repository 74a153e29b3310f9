import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_mixq.stages.calibration.rng import SWAPPED_SHARE, with_unseen_tokens

ORDINARY = torch.arange(3, 200)


@given(st.lists(st.lists(st.integers(0, 12), min_size=2, max_size=60), min_size=1, max_size=5), st.integers(0, 99))
def test_only_repeats_of_text_tokens_give_way_and_only_to_unseen_ones(lists, seed):
    rows = [torch.tensor(ids) for ids in lists]
    swapped = with_unseen_tokens(rows, ORDINARY, seed)
    assert [row.tolist() for row in rows] == lists
    assert [(len(row), row[0]) for row in swapped] == [(len(ids), ids[0]) for ids in lists]
    before, after = torch.cat(rows), torch.cat(swapped)
    changed = before != after
    assert set(before.tolist()) <= set(after.tolist())
    assert (before[changed] >= 3).all()
    assert set(after[changed].tolist()) <= set(ORDINARY.tolist()) - set(before.tolist())


def test_the_share_is_met_and_follows_the_seed():
    rows = [torch.full((5000,), 7)]
    first, again, other = (with_unseen_tokens(rows, ORDINARY, seed)[0] for seed in (0, 0, 1))
    assert float((first != 7).float().mean()) == pytest.approx(SWAPPED_SHARE, abs=0.02)
    assert first.equal(again)
    assert not first.equal(other)


@pytest.mark.parametrize("ordinary", [ORDINARY, ORDINARY[:0]])
def test_nothing_changes_where_no_token_is_unseen(ordinary):
    rows = [ORDINARY, ORDINARY]
    assert all(map(torch.equal, with_unseen_tokens(rows, ordinary, 0), rows))


def test_the_opening_of_the_first_sample_stays_whole():
    first, second = with_unseen_tokens([torch.full((256,), 7)] * 2, ORDINARY, 0)
    assert (first[:128] == 7).all()
    assert (first[128:] != 7).any() and (second[:128] != 7).any()
