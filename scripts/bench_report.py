"""Turns the samples of scripts/bench into a table, curves and the generated part of docs/performance.md."""

import json
import math
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from xml.sax.saxutils import escape

from bench_groups import FAR_NS, GROUPS, PINION, BenchError, Sample, size_text

BEGIN = "<!-- scripts/bench --publish writes from here -->"
END = "<!-- to here -->"
LARGER_UNITS = (("ns", "µs", 1e3), ("µs", "ms", 1e3), ("B", "KiB", 1024), ("bytes", "KiB", 1024))
COLOURS = ("#d1495b", "#00798c", "#b07d00")


@dataclass
class Results:
    machine: str = ""
    groups: dict[str, list[Sample]] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Results":
        if not path.exists():
            return Results()
        try:
            saved = json.loads(path.read_text())
            groups = {
                name: [Sample(**sample) for sample in samples] for name, samples in saved["groups"].items()
            }
            return Results(saved["machine"], groups)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BenchError(f"{path} does not hold results of this script: {error}") from error

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")


def describe_machine(versions: list[str], lines_ns: list[float]) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    kernel = platform.release().split("-")[0]
    text = ", ".join([f"{os.cpu_count()} CPUs ({processor})", f"Linux {kernel}", *versions])
    near, far = [ns for ns in lines_ns if ns < FAR_NS], [ns for ns in lines_ns if ns >= FAR_NS]
    times = [f"{median(each):.0f} ns between {name} CPUs" for name, each in (("near", near), ("far", far)) if each]
    if times:
        text += f". A bare cache line took {' and '.join(times)}"
    return text


def amount(value: float, unit: str) -> str:
    for base, larger, factor in LARGER_UNITS:
        if unit == base and value >= factor:
            value, unit = value / factor, larger
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def median_interval(values: list[float]) -> tuple[float, float] | None:
    """Holds the true median with a chance of 95%, whatever the distribution. Six values are the fewest."""
    count = len(values)
    outside = 0
    while sum(math.comb(count, below) for below in range(outside + 1)) <= 0.025 * 2**count:
        outside += 1
    return (sorted(values)[outside - 1], sorted(values)[-outside]) if outside else None


class Row:
    """One measure in one placement. Each sample of Pinion is compared with that of the peer whose median is best."""

    def __init__(self, samples: list[Sample]) -> None:
        self.own = next((sample for sample in samples if sample.subject == PINION), samples[0])
        self.values: dict[str, list[float]] = {self.own.subject: []}
        for sample in samples:
            self.values.setdefault(sample.subject, []).append(sample.value)
        self.medians = {subject: median(values) for subject, values in self.values.items()}
        is_rate = self.own.unit.endswith("/s")
        self.peers = sorted(list(self.values)[1:], key=self.medians.__getitem__, reverse=is_rate)
        best = self.values[self.peers[0]] if self.peers else []
        self.ratios = [own / peer for own, peer in zip(self.values[self.own.subject], best) if peer > 0]

    def score(self) -> float:
        return median(self.ratios) if self.ratios else self.medians[self.own.subject]

    def cells(self, title: str) -> list[str]:
        unit = self.own.unit
        ratio = f"**{self.score():.2f}**" if self.ratios else ""
        if interval := median_interval(self.ratios):
            ratio += f" ({interval[0]:.2f}–{interval[1]:.2f})"
        elif self.own.placement:
            ratio += f" (only {len(self.ratios)})"
        peers = ", ".join(f"{peer} {amount(self.medians[peer], unit)}" for peer in self.peers)
        return [title, self.own.placement, amount(self.medians[self.own.subject], unit), peers, ratio]


def rows_of(samples: Iterable[Sample]) -> list[Row]:
    by_measure: dict[str, dict[str, list[Sample]]] = {}
    for sample in sorted(samples, key=lambda sample: sample.curve_bytes or 0):
        by_measure.setdefault(sample.measure, {}).setdefault(sample.placement, []).append(sample)
    return [Row(each[placement]) for each in by_measure.values() for placement in sorted(each, reverse=True)]


def summary_of_curve(title: str, rows: list[Row]) -> list[list[str]]:
    """Its best and worst sizes, and the worst of the large ones, in each placement."""
    lines = []
    for which, choose, least_bytes in (("best", min, 0), ("worst", max, 0), ("worst from 256 KiB", max, 1 << 18)):
        for placement in ("near", "far"):
            among = [
                row for row in rows if row.own.placement == placement and (row.own.curve_bytes or 0) >= least_bytes
            ]
            if among:
                row = choose(among, key=Row.score)
                lines.append(row.cells(f"{title}: {which}, {row.own.measure}"))
    return lines


def table(results: Results, groups: list[str]) -> str:
    """A group of curve points is summed up, unless it is the only group."""
    lines = [["Measure", "CPUs", "Pinion", "Against", "Ratio (95% interval)"], ["---"] * 5]
    for name in groups:
        rows = rows_of(results.groups.get(name, []))
        if rows and rows[0].own.curve_bytes is not None and len(groups) > 1:
            lines += summary_of_curve(GROUPS[name].__doc__ or name, rows)
        else:
            lines += [row.cells(row.own.measure) for row in rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def chart(title: str, rows: list[Row]) -> str:
    """Median times by size. Both axes are logarithmic."""
    left, right, top, bottom = 80, 700, 40, 330
    sizes = [row.own.curve_bytes or 1 for row in rows]
    curves = {
        subject: [math.log10(row.medians[subject]) for row in rows]
        for subject in sorted(rows[0].medians, key=lambda subject: (subject != PINION, subject))
    }
    low = math.floor(min(min(curve) for curve in curves.values()))
    high = math.ceil(max(max(curve) for curve in curves.values()))

    def x(size: int) -> str:
        return f"{left + (right - left) * math.log2(size / sizes[0]) / math.log2(sizes[-1] / sizes[0]):.1f}"

    def y(exponent: float) -> str:
        return f"{bottom - (bottom - top) * (exponent - low) / (high - low):.1f}"

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="740" height="365"',
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="22" font-size="15">{escape(title)}</text>',
    ]
    for exponent in range(low, high + 1):
        parts.append(f'<path d="M{left} {y(exponent)}H{right}" stroke="#ddd"/>')
        label = amount(10**exponent, "ns")
        parts.append(f'<text x="{left - 8}" y="{y(exponent)}" dy="4" text-anchor="end">{label}</text>')
    for size in (size for size in sizes if math.log2(size) % 3 == 0):
        parts.append(f'<path d="M{x(size)} {top}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(size)}" y="{bottom + 18}" text-anchor="middle">{size_text(size)}</text>')
    for place, ((subject, exponents), colour) in enumerate(zip(curves.items(), COLOURS)):
        points = " ".join(f"{x(size)},{y(exponent)}" for size, exponent in zip(sizes, exponents))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(
            f'<text x="{left + 12}" y="{top + 18 + 16 * place}" fill="{colour}">— {escape(subject)}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


def publish(results: Results, page: Path) -> None:
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not begin or not end:
        raise BenchError(f"{page} lacks the lines {BEGIN} and {END}")
    if not results.groups:
        raise BenchError("there are no results to publish")
    text = f"Measured on {results.machine}.\n\n{table(results, list(GROUPS))}\n"
    if missing := [name for name in GROUPS if name not in results.groups]:
        text += f"\nNot measured: {', '.join(missing)}.\n"
    for placement in ("near", "far"):
        if rows := [row for row in rows_of(results.groups.get("sizes", [])) if row.own.placement == placement]:
            title = f"One-way latency between {placement} CPUs"
            page.with_name(f"latency-{placement}.svg").write_text(chart(title, rows))
            text += f"\n![{title}](latency-{placement}.svg)\n"
    page.write_text(f"{before}{BEGIN}\n{text}{END}{after}")
