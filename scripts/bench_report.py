"""Turns the samples of scripts/bench into a table, curves and the generated part of docs/performance.md."""

import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from xml.sax.saxutils import escape

from bench_groups import GROUPS, PINION, BenchError, Sample, size_text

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
    if lines_ns:
        spread = f"{min(lines_ns):.0f}–{max(lines_ns):.0f}"
        text += f". A bare cache line took {median(lines_ns):.0f} ns ({spread}) from one CPU to the other"
    return text


def amount(value: float, unit: str) -> str:
    for base, larger, factor in LARGER_UNITS:
        if unit == base and value >= factor:
            value, unit = value / factor, larger
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


class Row:
    """One measure. Each turn of Pinion is compared with the same turn of the peer whose median is best."""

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
        if len(self.ratios) > 1:
            ratio += f" ({min(self.ratios):.2f}–{max(self.ratios):.2f})"
        peers = ", ".join(f"{peer} {amount(self.medians[peer], unit)}" for peer in self.peers)
        return [title, amount(self.medians[self.own.subject], unit), peers, ratio]


def rows_of(samples: Iterable[Sample]) -> list[Row]:
    by_measure: dict[str, list[Sample]] = {}
    for sample in samples:
        by_measure.setdefault(sample.measure, []).append(sample)
    return [Row(each) for each in by_measure.values()]


def table(results: Results, groups: list[str]) -> str:
    """A group of curve points is summed up by its worst, unless it is the only group."""
    lines = [["Measure", "Pinion", "Against", "Ratio (range)"], ["---"] * 4]
    for name in groups:
        rows = rows_of(results.groups.get(name, []))
        if rows and rows[0].own.curve_bytes is not None and len(groups) > 1:
            worst = max(rows, key=Row.score)
            lines.append(worst.cells(f"latency at the worst of {len(rows)} sizes, {worst.own.measure}"))
        else:
            lines += [row.cells(row.own.measure) for row in rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def chart(
    title: str, rows: list[Row], figure: Callable[[int, float], float], label: Callable[[float], str]
) -> str:
    """Both axes are logarithmic. `figure` turns a size and its median nanoseconds into what is drawn."""
    left, right, top, bottom = 80, 700, 40, 330
    sizes = [row.own.curve_bytes or 1 for row in rows]
    curves = {
        subject: [math.log10(figure(size, row.medians[subject])) for size, row in zip(sizes, rows)]
        for subject in sorted(rows[0].medians, key=lambda subject: (subject != PINION, subject))
    }
    low = math.floor(min(min(curve) for curve in curves.values()))
    high = math.ceil(max(max(curve) for curve in curves.values()))

    def x(size: int) -> str:
        return f"{left + (right - left) * math.log2(size) / math.log2(sizes[-1]):.1f}"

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
        parts.append(
            f'<text x="{left - 8}" y="{y(exponent)}" dy="4" text-anchor="end">{label(10**exponent)}</text>'
        )
    for size in sizes[::3]:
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
    if rows := rows_of(results.groups.get("sizes", [])):
        latency = chart("One-way latency on one node", rows, lambda _, ns: ns, lambda ns: amount(ns, "ns"))
        bandwidth = chart(
            "Ping-pong bandwidth on one node", rows, lambda size, ns: size / ns, "{:g} GB/s".format
        )
        page.with_name("latency.svg").write_text(latency)
        page.with_name("bandwidth.svg").write_text(bandwidth)
        text += "\n![Latency by message size](latency.svg)\n![Bandwidth by message size](bandwidth.svg)\n"
    page.write_text(f"{before}{BEGIN}\n{text}{END}{after}")
