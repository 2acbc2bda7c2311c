"""A load test's results, as a table and as JSON."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from .load import STEPS, Request
from .metrics import Growth

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
# Each hit rate's counter, and the label that divides it.
SHARES = {
    "blobs": ("lamina_cache_blobs_total", "result"),
    "bytes": ("lamina_cache_bytes_total", "tier"),
    "layers": ("lamina_builder_layers_total", "result"),
}

Spread = dict[str, float]


@dataclass(frozen=True)
class Report:
    steps: dict[str, Spread]
    phases: dict[str, Spread]
    errors: dict[str, int]
    retries: dict[str, int]
    hosts: dict[str, int]
    hit_rates: dict[str, dict[str, float]]
    left_behind: list[str] | None
    requests: Sequence[Request]

    def json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def table(self) -> str:
        lines = [f"| Seconds | Count | {' | '.join(PERCENTILES)} |", "|---" * 6 + "|"]
        rows = self.steps | {f"phase {name}": it for name, it in self.phases.items()}
        for name, row in rows.items():
            cells = " | ".join(f"{row[column]:.3f}" for column in PERCENTILES)
            lines.append(f"| {name} | {row['count']} | {cells} |")
        failed = sum(bool(request.errors) for request in self.requests)
        lines += [
            "",
            f"Requests: {len(self.requests)}, of which {failed} failed",
            f"Errors: {listing(self.errors)}",
            f"Retries: {listing(self.retries)}",
            f"Sandboxes by host ID: {listing(self.hosts)}",
            f"Left behind: {'unknown' if self.left_behind is None else len(self.left_behind)}",
        ]
        for name, shares in self.hit_rates.items():
            percents = {part: f"{share:.0%}" for part, share in shares.items()}
            lines.append(f"{name.capitalize()} by {SHARES[name][1]}: {listing(percents)}")
        return "\n".join(lines)


def summarize(requests: Sequence[Request], growth: Growth, left: list[str] | None) -> Report:
    steps = {name: [it.seconds[name] for it in requests if name in it.seconds] for name in STEPS}
    phases: dict[str, list[float]] = {}
    for request in requests:
        for name, seconds in request.phases.items():
            phases.setdefault(name, []).append(seconds)
    counts = {name: growth.by(*counter) for name, counter in SHARES.items()}
    return Report(
        steps={name: spread(values) for name, values in steps.items() if values},
        phases={name: spread(values) for name, values in phases.items()},
        errors=dict(Counter(f"{e.step} {e.reason}" for it in requests for e in it.errors)),
        retries=dict(Counter(reason for it in requests for reason in it.retries)),
        hosts=dict(Counter(it.host for it in requests if it.host)),
        hit_rates={name: shares(parts) for name, parts in counts.items() if any(parts.values())},
        left_behind=left,
        requests=requests,
    )


def spread(values: Sequence[float]) -> Spread:
    """Percentiles by nearest rank, so that each is a value that was measured."""
    ordered = sorted(values)
    ranks = {name: math.ceil(len(ordered) * percent / 100) for name, percent in PERCENTILES.items()}
    return {"count": len(ordered)} | {name: ordered[rank - 1] for name, rank in ranks.items()}


def shares(parts: Mapping[str, float]) -> dict[str, float]:
    return {name: value / sum(parts.values()) for name, value in parts.items()}


def listing(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in sorted(values.items())) or "none"
