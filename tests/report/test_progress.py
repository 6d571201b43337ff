import re

import pytest

from bringup.report.progress import ProgressCounts
from bringup.results.samples import Progress
from tests.support.command import bringup
from tests.support.models import chain, saved

SLOW = """
import time
def run(path, feeds):
    time.sleep(4)
    return [-value for value in feeds.values()]
"""


@pytest.mark.slow
def test_a_stage_that_reports_nothing_is_shown_in_a_pipe(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    done = bringup("check", saved(chain("Neg"), tmp_path), "-b", "slow.py:run", "--json", cwd=tmp_path)
    assert done.json["verdict"] == "pass"
    assert re.search(r"^Checking \(\d+ s", done.err, re.M)


def test_counts_move_one_way_through_several_searches():
    counts = ProgressCounts()
    steps = [(90, 1, 0), (4, 7, 0), (86, 9, 1), (2, 3, 0)]
    assert [counts.describe(Progress("Locating", *step)) for step in steps] == [
        "Locating: 90 nodes left, 1 probe",
        "Locating: 4 nodes left, 7 probes",
        "Locating: 9 probes, 1 fault found",
        "Locating: 2 nodes left, 12 probes, 1 fault found",
    ]
