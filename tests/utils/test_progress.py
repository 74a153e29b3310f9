import pytest

from hf_mixq.utils import progress


@pytest.fixture
def bars(monkeypatch):
    made, real = [], progress._bar
    monkeypatch.setattr(progress, "are_progress_bars_disabled", lambda: False)
    monkeypatch.setattr(progress, "_bar", lambda *given: made.append(real(*given)) or made[-1])
    return made


def test_steps_fill_their_shares_of_one_bar_and_a_skipped_one_takes_no_time(bars):
    with progress.overall([("cached", 50), ("first", 10), ("second", 30)]):
        done = [bars[0].n / bars[0].total for title in ("first", "second") for _ in progress.track(range(2), title)]
        assert (done, bars[0].n, bars[0].total) == ([0, 0.125, 0.25, 0.625], 40, 40)
    assert len(bars) == 1


def test_a_whole_run_has_one_bar_and_expects_each_of_its_steps(bars, quantize, whole_text, monkeypatch, tmp_path):
    titles, real = {}, progress._Overall.step
    monkeypatch.setattr(
        progress._Overall,
        "step",
        lambda own, title, total: titles.update({title: own._expected}) or real(own, title, total),
    )
    options = {"effort": "best", "num_samples": 2, "target_bpw": 3, "seq_len": 72, "evaluate": True, "eval_samples": 1}
    quantize("llama", cache_dir=tmp_path, **options)
    assert len(bars) == 1 and list(titles) == list(titles["Rounding"])


def test_a_family_has_one_bar_whose_total_never_grows(bars, cli, source, tmp_path, monkeypatch):
    totals, real = [], progress._Overall.step
    monkeypatch.setattr(
        progress._Overall, "step", lambda own, *given: totals.append(own.bar.total) or real(own, *given)
    )
    small = ["--num-samples", 2, "--seq-len", 32, "--eval-samples", 1]
    assert cli("quantize", source("llama"), "--bpw", "3.5,4.5,5.5", "-o", tmp_path / "out", *small)[0] == 0
    assert len(bars) == 1 and max(totals) == pytest.approx(totals[0])
