"""The load generator's own arithmetic and pacing, with no fleet."""

import threading
import unittest
from collections import Counter
from collections.abc import Iterator
from unittest import mock

from .. import arrivals, metrics
from ..client import Client, Failure
from ..load import Load, Workload
from ..report import spread


class Generator(unittest.TestCase):
    def test_arrivals_have_the_rate_and_the_skew(self) -> None:
        drawn = list(arrivals.bounded(arrivals.poisson(50, "abcd", 1, seed=1), 10**6, 400))
        self.assertAlmostEqual(len(drawn) / 400, 50, delta=1)
        counts = Counter(arrival.image for arrival in drawn)
        self.assertAlmostEqual(counts["a"] / counts["d"], 4, delta=0.3)

    def test_percentiles_are_by_nearest_rank(self) -> None:
        expected = {"count": 200, "p50": 100, "p90": 180, "p99": 198, "max": 200}
        self.assertEqual(spread(range(200, 0, -1)), expected)

    def test_counters_grow_across_a_restart(self) -> None:
        growth = metrics.Growth()
        for hits in (100, 110, 3, 5):
            text = f'# TYPE blobs_total counter\nblobs_total{{result="hit"}} {hits}\n'
            growth.note("host", metrics.parse(text))
        self.assertEqual(growth.by("blobs_total", "result"), {"hit": 15})

    def test_a_stuck_fleet_does_not_hold_arrivals_back(self) -> None:
        all_arrived = threading.Event()

        def schedule() -> Iterator[arrivals.Arrival]:
            yield from [arrivals.Arrival(0, "image")] * 5
            all_arrived.set()

        def create(*_: object) -> None:
            all_arrived.wait(60)
            raise Failure("STUCK", "")

        load = Load(mock.Mock(Client, create=create), Workload(max_in_flight=2))
        load.run(schedule())
        reasons = [error.reason for request in load.requests for error in request.errors]
        self.assertEqual(reasons, ["STUCK"] * 2 + ["SHED"] * 3)
