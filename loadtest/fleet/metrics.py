"""Reads the services' Prometheus endpoints."""

import sys
import threading
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

SCRAPE_TIMEOUT_SECONDS = 30
SCRAPE_INTERVAL_SECONDS = 5

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str) -> str:
    with _direct.open(url, timeout=SCRAPE_TIMEOUT_SECONDS) as response:
        return bytes(response.read()).decode()


def parse(text: str) -> list[Sample]:
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(samples: Sequence[Sample], name: str, **labels: str) -> float:
    return sum(
        it.value for it in samples if it.name == name and labels.items() <= it.labels.items()
    )


class Growth:
    """How much counters have grown over a series of scrapes, across restarts of their services."""

    def __init__(self) -> None:
        self._last: dict[str, dict[tuple[str, frozenset[tuple[str, str]]], float]] = {}
        self._grown: dict[tuple[str, frozenset[tuple[str, str]]], float] = defaultdict(float)

    def note(self, source: str, samples: Sequence[Sample]) -> None:
        counters = (it for it in samples if it.name.endswith("_total"))
        now = {(it.name, frozenset(it.labels.items())): it.value for it in counters}
        before = self._last.get(source, now)
        if any(now.get(series, 0) < value for series, value in before.items()):
            before = {}
        for series, value in now.items():
            self._grown[series] += value - before.get(series, 0)
        self._last[source] = now

    def by(self, name: str, label: str) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for (series, labels), value in self._grown.items():
            if series == name:
                sums[dict(labels).get(label, "")] += value
        return dict(sums)


@contextmanager
def watching(urls: Sequence[str]) -> Iterator[Growth]:
    growth, done, silent = Growth(), threading.Event(), set()

    def scrape() -> None:
        for url in urls:
            try:
                growth.note(url, parse(fetch(url)))
            except (OSError, HTTPException, ValueError) as error:
                if url not in silent:
                    print(f"warning: cannot read {url}: {error}", file=sys.stderr)
                silent.add(url)

    def keep_scraping() -> None:
        while not done.wait(SCRAPE_INTERVAL_SECONDS):
            scrape()

    scrape()
    scraper = threading.Thread(target=keep_scraping)
    scraper.start()
    try:
        yield growth
    finally:
        done.set()
        scraper.join()
        scrape()
