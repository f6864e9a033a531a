import json
from types import SimpleNamespace

import pytest

from ekidenctl.load.recorder import Recorder, Window
from ekidenctl.load.render import print_report
from ekidenctl.load.report import summarise
from router.generation import Targets


class Run:
    """Measures from 10 s to 20 s, on two chips, with targets of 1 s and 100 ms."""

    def __init__(self):
        self.recorder = Recorder(Window(ramp_s=10, duration_s=10, drain_s=30))

    def arrive(self, at_s, prompt=100, reusable=0, retries=True):
        call = SimpleNamespace(prompt_tokens=prompt, reusable_tokens=reusable, retries=retries)
        return self.recorder.arrived(call, at_s)

    def answer(self, record, first_s, tpot_s=0.05, tokens=11, cached=0):
        for number in range(tokens):
            self.recorder.tokens(record, first_s + number * tpot_s)
        self.recorder.finished(record, first_s + (tokens - 1) * tpot_s, cached)

    def report(self, now=50):
        return summarise(self.recorder, Targets(1, 0.1), now, load=3, chips=2)


@pytest.fixture
def run():
    return Run()


def test_a_request_attains_only_if_it_finishes_within_both_targets(run):
    run.answer(run.arrive(11), 12)
    run.answer(run.arrive(11), 11.5, tokens=1)
    run.answer(run.arrive(11), 12.01)
    run.answer(run.arrive(11), 11.5, tpot_s=0.11)
    run.recorder.refused(run.arrive(11, retries=False))
    run.recorder.tokens(run.arrive(11), 11.5)
    broken = run.arrive(11)
    run.recorder.tokens(broken, 11.5)
    run.recorder.failed(broken)
    report = run.report()
    assert (report.attainment, report.admitted_attainment) == (2 / 7, 2 / 6)
    assert (report.requests, report.finished, report.refused, report.failed, report.unfinished) == (
        7,
        4,
        1,
        1,
        1,
    )
    assert report.tokens_per_s_within_targets == pytest.approx((111 + 101) / 10)


def test_the_clock_of_a_refused_agent_keeps_running(run):
    record = run.arrive(11)
    run.recorder.refused(record)
    run.recorder.refused(record)
    assert not run.recorder.done(21)
    run.answer(record, 13.5)
    report = run.report()
    assert (report.ttft_p99_ms, report.attainment, report.refused, report.finished) == (2500, 0, 1, 1)
    assert report.admitted_attainment is None


def test_latency_follows_arrivals_in_the_window_and_throughput_what_ends_in_it(run):
    run.answer(run.arrive(1, prompt=5), 2)
    run.answer(run.arrive(2, prompt=989), 11, tpot_s=0.5)
    run.answer(run.arrive(15, prompt=189, reusable=180), 15.5, cached=100)
    slow = run.arrive(19, prompt=211, reusable=120)
    run.arrive(20)
    assert not run.recorder.done(25) and run.recorder.done(50)
    run.answer(slow, 26)
    assert run.recorder.done(27) and not run.recorder.done(19)
    report = run.report(27)
    assert (report.requests, report.attainment, report.ttft_p50_ms, report.ttft_p99_ms) == (2, 0.5, 500, 7000)
    assert report.tokens_per_s_per_chip == pytest.approx((1000 + 200) / 10 / 2)
    assert report.output_tokens_per_s_per_chip == pytest.approx(22 / 10 / 2)
    assert (report.cache_hit_rate, report.ideal_cache_hit_rate) == (0.25, 0.75)
    assert (report.tpot_p90_ms, report.gap_p99_ms, report.end_to_end_p90_ms) == (50, 50, 7500)


def test_starving_the_largest_prefills_shows(run):
    for _ in range(38):
        run.answer(run.arrive(11, prompt=90_000, reusable=89_900), 11.1)
    run.answer(run.arrive(11, prompt=5000), 14)
    run.arrive(12, prompt=6000)
    report = run.report()
    assert (report.attainment, report.large_prefills_served, report.large_prefills_attained) == (0.95, 0.5, 0)
    assert report.ttft_p99_ms == 38_000


@pytest.mark.parametrize("counted", ["as they come", "at the end"])
@pytest.mark.parametrize(("batch", "gap_p99_ms"), [(50, 2000), (200, 0)])
def test_tokens_that_arrive_together_make_one_gap(run, counted, batch, gap_p99_ms):
    record = run.arrive(11)
    run.recorder.tokens(record, 12)
    run.recorder.tokens(record, 14, batch if counted == "as they come" else 1)
    if counted == "at the end":
        run.recorder.recount(record, batch + 1)
    run.recorder.finished(record, 14, None)
    report = run.report()
    assert (report.gap_p99_ms, report.tpot_p50_ms, report.cache_hit_rate) == (gap_p99_ms, 2000 / batch, None)


def test_a_run_that_stops_early_has_a_shorter_window(run):
    run.answer(run.arrive(10, prompt=89), 11)
    assert run.report(now=12).tokens_per_s_per_chip == 100 / 2 / 2


def test_an_empty_report_prints_in_both_forms(run, capsys):
    print_report(run.report(now=0), "[a title]", as_json=True, policy="slo")
    fields = json.loads(capsys.readouterr().out)
    expected = {"load": 3, "attainment": None, "tokens_per_s_per_chip": 0, "cache_hit_rate": None}
    assert fields.items() >= (expected | {"ttft_p99_ms": None, "refused": 0, "policy": "slo"}).items()
    print_report(run.report(now=0), "[a title]", as_json=False)
    table = capsys.readouterr().out
    assert "[a title]" in table and "n/a" in table
