import os
from pathlib import Path

import numpy as np

import bringup
from bringup.workers.cache import Cache
from bringup.workers.messages import Reply
from tests.support import planted
from tests.support.models import chain
from tests.support.real_faults import real_fault


def entries():
    return list(Path(os.environ["BRINGUP_PROBE_CACHE"]).iterdir())


def test_a_repeated_diagnosis_is_replayed_even_from_a_damaged_cache(tmp_path):
    model = real_fault("ort_transpose_matvec").model
    first, second = (bringup.diagnose(model, "ort", tmp_path) for _ in range(2))
    assert (first.cached_probes, second.faults) == (0, first.faults)
    # The first check, the repeats and the proof are always run.
    assert second.faults[0].probes_to_locate // 2 < second.cached_probes < second.probes
    assert bringup.diagnose(model, "ort", tmp_path, cache=False).cached_probes == 0
    assert bringup.diagnose(model, "ort:level=none", tmp_path).verdict == "pass"
    for entry in entries():
        entry.write_bytes(entry.read_bytes()[:-3] + b"xyz")
    third = bringup.diagnose(model, "ort", tmp_path)
    assert (third.cached_probes, third.faults) == (0, first.faults)


def test_passes_and_users_backends_are_not_kept(tmp_path):
    assert bringup.diagnose(chain("Tanh"), planted.wrong_tanh, tmp_path).faults
    assert bringup.diagnose(chain("Tanh"), "ort", tmp_path).verdict == "pass"
    assert entries() == []


def test_the_oldest_entries_go_when_the_limit_is_reached(tmp_path):
    cache, entry = Cache(tmp_path, b"", max_bytes=1 << 20), Reply([[np.zeros(25_000)]], seconds=0.1)
    places = [cache.place(number) for number in range(12)]
    for age, place in enumerate(places):
        cache.write(place, entry)
        os.utime(place, (age, age))
    cache.prune()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1 << 20
    assert cache.read(places[0], 1) is None and cache.read(places[-1], 1).seconds == 0.1
