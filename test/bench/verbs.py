#!/usr/bin/env python3
"""Measures the verbs link in the Soft-RoCE VM, beside verbs;ofi_rxm and perftest.

Prints one JSON object for each figure, as scripts/bench reads them.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONDA_LIBRARIES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pinion/conda/lib"
PINION = "pinion"
RXM = "verbs;ofi_rxm"
MEBIBYTE = 1 << 20
DEVICE_LIBRARIES = ("librxe", "libibverbs")


def report(measure: str, subject: str, value: float, unit: str) -> None:
    line = {"measure": f"verbs, {measure}", "subject": subject, "value": value, "unit": unit}
    print(json.dumps(line), flush=True)


@dataclass
class Guest:
    """What runs inside the VM."""

    build: Path
    rounds: int

    def run(self, provider: str, command: list[str], **settings: str) -> list[str]:
        environment = os.environ | settings | {
            "FI_PROVIDER_PATH": str(self.build / ".libs"),
            "FI_PROVIDER": provider.replace(";", ","),
            "FI_PINION_LINK": "verbs",
            "FI_UNIVERSE_SIZE": "16",  # rxm's default asks for a larger CQ than Soft-RoCE has
        }
        if CONDA_LIBRARIES.is_dir():
            environment["LD_LIBRARY_PATH"] = str(CONDA_LIBRARIES)
        return subprocess.check_output(command, env=environment, text=True, timeout=300).split()

    def program(self, name: str) -> str:
        return str(self.build / "test/bench" / name)

    def figures(self, name: str, provider: str, *arguments: str) -> list[float]:
        return [float(word) for word in self.run(provider, [self.program(name), provider, *arguments])]


def perftest(tool: str, size: int, count: int, column: int) -> float:
    """Runs both ends on the guest's loopback, pinned as fabric_bench pins its own."""
    command = [tool, "-F", "-x", "1", "-s", str(size), "-n", str(count)]
    with subprocess.Popen(["taskset", "-c", "1", *command], stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(20):
                time.sleep(0.5)
                client = subprocess.run(
                    ["taskset", "-c", "0", *command, "127.0.0.1"], capture_output=True, text=True, timeout=120
                )
                for fields in map(str.split, client.stdout.splitlines()):
                    if fields[:2] == [str(size), str(count)]:
                        return float(fields[column])
        finally:
            server.kill()
    raise RuntimeError(f"{tool} gave no result: {client.stderr.strip()}")


def instructions_outside_device(profile: str) -> int:
    """The total of a callgrind profile, less all that was spent in calls into the device's libraries."""
    total = 0
    own = callee = ""
    in_call = False
    for line in profile.splitlines():
        key, _, value = line.partition("=")
        if key == "ob":
            own = callee = value
        elif key == "cob":
            callee = value
        elif key == "calls":
            in_call = True
        elif line[:1].isdigit():
            cost = sum(int(field) for field in line.split()[1:])
            from_device, into_device = (any(name in path for name in DEVICE_LIBRARIES) for path in (own, callee))
            if not in_call:
                total += cost
            elif into_device and not from_device:
                total -= cost
            in_call, callee = False, own
    return total


def measure_instructions(guest: Guest) -> None:
    for test, size in (("instructions", "8 B"), ("rendezvous", "64 KiB")):
        for provider in (PINION, RXM):
            count = count_instructions(guest, provider, test)
            report(f"instructions to send and receive {size}", provider, count, "instructions")


def count_instructions(guest: Guest, provider: str, test: str) -> int:
    with tempfile.NamedTemporaryFile("r") as profile:
        valgrind = ["valgrind", "--tool=callgrind", "--log-file=/dev/null", "--collect-atstart=no"]
        valgrind += ["--compress-strings=no", "--compress-pos=no", f"--callgrind-out-file={profile.name}"]
        command = [*valgrind, guest.program("verbs_bench"), provider, test]
        # Valgrind has no userfaultfd, so both providers register each large buffer anew.
        *late, messages = guest.run(provider, command, FI_MR_CACHE_MONITOR="disabled")
        if len(late) > int(messages) / 20:
            raise RuntimeError(f"{len(late)} of {messages} messages came after the polls that were counted")
        return round(instructions_outside_device(profile.read()) / int(messages))


def measure_requests(guest: Guest) -> None:
    requests, completions = guest.figures("verbs_bench", PINION, "requests")
    report("work requests per 8 B message", PINION, requests, "requests")
    report("completions per 64 streamed sends", PINION, completions, "completions")


def measure_latency(guest: Guest) -> None:
    measure, count, mean_column = "8 B latency in the VM", 5000, 5
    for _ in range(guest.rounds):
        report(measure, PINION, guest.figures("fabric_bench", PINION, "latency", f"8:{count}")[0], "ns")
        # perftest prints "inf" when it fails to calibrate the emulated clock.
        tries = (perftest("ib_send_lat", 8, count, mean_column) for _ in range(3))
        microseconds = next(filter(math.isfinite, tries), None)
        if microseconds is None:
            raise RuntimeError("ib_send_lat gave no finite result")
        report(measure, "ib_send_lat", 1000 * microseconds, "ns")


def measure_bandwidth(guest: Guest) -> None:
    measure, count, mean_column = "1 MiB bandwidth in the VM", 40, 3
    for _ in range(guest.rounds):
        each_ns = guest.figures("fabric_bench", PINION, "stream", f"{MEBIBYTE}:{count}")[0]
        report(measure, PINION, round(1e9 / each_ns, 2), "MiB/s")
        report(measure, "ib_read_bw", perftest("ib_read_bw", MEBIBYTE, count, mean_column), "MiB/s")


def beside_rxm(test: str, measure: str, turns_per_round: int = 1) -> Callable[[Guest], None]:
    def run(guest: Guest) -> None:
        for turn in range(guest.rounds * turns_per_round):
            for provider in (RXM, PINION) if turn % 2 else (PINION, RXM):
                report(measure, provider, min(guest.figures("verbs_bench", provider, test)), "ns")

    return run


def measure_memory(guest: Guest) -> None:
    # Fewer peers would let one step of a pool's growth decide the figure.
    # The first peer, which is not counted, must touch all 511 receive buffers that the peers share.
    own, device = guest.figures("fabric_bench", PINION, "connected", "12:600")
    report("resident memory per connected peer, without the driver's queues", PINION, own, "bytes")
    report("Soft-RoCE's queues per connected peer", PINION, device, "bytes")


MEASURES: dict[str, Callable[[Guest], None]] = {
    "instructions": measure_instructions,
    "requests": measure_requests,
    "latency": measure_latency,
    "bandwidth": measure_bandwidth,
    # The host's placement of the guest's CPUs moves this time by half, from one turn to the next.
    "fresh": beside_rxm("fresh", "16 MiB from a never-seen buffer in the VM", turns_per_round=3),
    "first": beside_rxm("first", "time to the first message in the VM"),
    "memory": measure_memory,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a tree with fabric_bench and verbs_bench")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(MEASURES), default=list(MEASURES))
    parser.add_argument("--here", action="store_true", help="already in the VM")
    options = parser.parse_args()
    if not options.here:
        return subprocess.call([ROOT / "test/vm/run", sys.executable, __file__, "--here", *sys.argv[1:]])
    guest = Guest(options.build.resolve(), options.rounds)
    status = 0
    for name in options.only:
        try:
            MEASURES[name](guest)
        except (RuntimeError, subprocess.SubprocessError) as error:
            print(f"verbs.py: {name}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
