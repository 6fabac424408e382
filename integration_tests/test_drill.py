"""`fluidic drill`, which checks its own answers."""

import json

import pytest

from commands import FLUIDIC, GRANITE, only_error, run
from forks import printed_by_fluidic, run_forked


def test_the_timeline_shows_each_fault_and_only_a_pause_loses_a_rank():
    words = "--fault", "pause", "flip", "slow", "--victim", 1, "--peer-timeout", 2
    flip, slow, pause, lost = run(FLUIDIC, "drill", *words).stdout.split("\n\n")
    assert "The scrubber found it" in flip and "repaired from a replica" in flip
    assert "Rank 1 is busy" in slow and "Rank 1 stops" in pause
    assert [part.count("  same") for part in (flip, slow, pause)] == [3, 3, 2]
    assert lost == "Lost ranks: 1.\n"


@pytest.mark.parametrize(("replicas", "victim", "own_launcher"), [(2, 0, True), (1, 1, False)])
def test_granite_gives_the_same_tokens_after_a_kill(replicas, victim, own_launcher):
    words = "drill", GRANITE, "--fault", "kill", "--replicas", replicas, "--victim", victim, "--tokens", 3, "--json"
    result = json.loads(run(FLUIDIC, *words).stdout if own_launcher else printed_by_fluidic(3, *words, doomed=[victim]))
    assert result["lost_ranks"] == [victim]
    ((first, second),) = (fault["survivors"] for fault in result["timeline"])
    assert first["same_tokens"] and second["same_tokens"]


def test_a_drill_that_cannot_work_is_refused():
    assert "at most one of them" in run(FLUIDIC, "drill", "--fault", "kill", "cut", status=2).stderr
    assert "at least 3 ranks" in only_error(run(FLUIDIC, "drill", "--ranks", 1, status=1))


def test_a_rank_with_no_files_is_killed_and_comes_back():
    result = json.loads(run_forked(FLUIDIC, "drill", "--fault", "restart", "--victim", 0, "--json").stdout)
    assert result["rank"] == 0 and result["same_tokens"] and result["answers"] > 2
