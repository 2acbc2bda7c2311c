"""When requests arrive, and for which image."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Arrival:
    seconds: float
    image: str


def poisson(rate: float, images: Sequence[str], skew: float, seed: int) -> Iterator[Arrival]:
    """`rate` a second without end. By Zipf's law, the nth image has the weight 1 / n ** skew."""
    chance = random.Random(seed)
    weights = list(itertools.accumulate((n + 1) ** -skew for n in range(len(images))))
    seconds = 0.0
    while True:
        yield Arrival(seconds, chance.choices(images, cum_weights=weights)[0])
        seconds += chance.expovariate(rate)


def bounded(arrivals: Iterator[Arrival], count: int, seconds: float) -> Iterator[Arrival]:
    return itertools.takewhile(lambda it: it.seconds < seconds, itertools.islice(arrivals, count))
