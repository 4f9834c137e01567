from compilecheck.probes.watch.recording import Tally


def test_it_counts_exactly_and_reports_at_each_doubling():
    reported = []
    tally = Tally(lambda: reported.append(tally.count))
    for count in range(1, 21):
        assert tally.tick({"locals": None}) is True
        assert tally.count == count
    assert reported == [1, 2, 4, 8, 16]
