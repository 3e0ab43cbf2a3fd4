"""The measurements of scripts/bench. Each group yields one sample for each subject, figure and turn."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
CONDA = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pinion/conda"
ISOLATE = TOP / "test/isolate"  # ucx_perftest and mpirun listen on every interface
KIB = 1 << 10
MIB = 1 << 20
PINION = "pinion"


class BenchError(Exception):
    pass


@dataclass
class Sample:
    measure: str
    subject: str
    value: float
    unit: str = "ns"
    curve_bytes: int | None = None  # for a point of the curves


@dataclass
class Case:
    measure: str
    size: int
    count: int


Subject = Callable[[Sequence[Case]], list[float]]
Word = str | Path


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def round_trips(size: int) -> int:
    """Enough for about 30 ms."""
    return max(8, 15_000_000 // (150 + size // 10))


def arguments_of(cases: Sequence[Case]) -> list[str]:
    return [f"{case.size}:{case.count}" for case in cases]


def find_tool(name: str, debian_name: str | None = None) -> str:
    found = shutil.which(name, path=CONDA / "bin") or shutil.which(debian_name or name)
    if found is None:
        raise BenchError(f"{name} is missing; run scripts/setup all")
    return found


class Machine:
    """Runs the programs, with conda-forge's libfabric, UCX and Open MPI where they are installed."""

    def __init__(self, build: Path, repeats: int) -> None:
        self.build = build
        self.repeats = repeats
        self.lines_ns: list[float] = []  # at each turn
        self.cpus = sorted(os.sched_getaffinity(0))[:2]
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("FI_", "UCX_", "OMPI_"))
        }
        self.environment |= {
            "FI_PROVIDER_PATH": str(build / ".libs"),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        self.libraries = [f"LD_LIBRARY_PATH={CONDA / 'lib'}"] if CONDA.is_dir() else []

    def run(self, *command: Word, seconds: int = 120) -> str:
        try:
            process = subprocess.Popen(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise BenchError(f"no result after {seconds} s from: {' '.join(map(str, command))}") from error
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGTERM)
        if process.returncode != 0:
            raise BenchError(f"status {process.returncode} from: {' '.join(map(str, command))}\n{errors}")
        return output

    def on_two_cpus(self, *command: Word) -> list[Word]:
        return ["taskset", "-c", ",".join(map(str, self.cpus)), "env", *self.libraries, *command]

    def versions(self) -> list[str]:
        tools = [
            ("libfabric", "fi_info", "--version", r"libfabric: (\S+)"),
            ("UCX", "ucx_info", "-v", r"(\d+\.\d+\.\d+)"),
            ("Open MPI", "ompi_info", "--version", r"v(\d\S+)"),
        ]
        found = []
        for name, tool, option, pattern in tools:
            try:
                version = re.search(pattern, self.run(*self.on_two_cpus(find_tool(tool), option)))
            except BenchError:
                continue
            found += [f"{name} {version[1]}"] if version else []
        return found

    def provider(self, name: str, test: str, cases: Sequence[Case]) -> list[float]:
        program = self.build / "test/bench/fabric_bench"
        output = self.run(*self.on_two_cpus(f"FI_PROVIDER={name}", program, name, test, *arguments_of(cases)))
        return [float(line) for line in output.split()]

    def ucx(self, test: str, cases: Sequence[Case]) -> list[float]:
        # The client starts once the server listens, which is the only TCP socket of the namespace.
        script = """"$0" -b "$1" -c "$3" >/dev/null & server=$!
                    while kill -0 $server && ! grep -q ' 0A ' /proc/net/tcp; do sleep 0.01; done
                    "$0" 127.0.0.1 -f -v -b "$1" -c "$2" || kill $server; wait $server"""
        with tempfile.NamedTemporaryFile("w") as batch:
            batch.writelines(
                f"case -t {test} -s {c.size} -n {c.count} -w {c.count // 10 + 2}\n" for c in cases
            )
            batch.flush()
            cpus = map(str, self.cpus)
            output = self.run(ISOLATE, "sh", "-c", script, find_tool("ucx_perftest"), batch.name, *cpus)
        rows = [line.split(",") for line in output.splitlines() if line.startswith("case,")]
        # Latency has three decimals of a microsecond, and the rate more digits but only when it is high.
        return [1e9 / float(row[8]) if float(row[8]) > 1e4 else float(row[4]) * 1e3 for row in rows]

    def mpi(self, layer: str, ranks: int, *program: Word) -> str:
        settings = {
            PINION: "pml cm mtl ofi btl self",
            "Open MPI sm": "pml ob1 btl self,vader",
            "Open MPI UCX": "pml ucx pml_ucx_tls any pml_ucx_devices any btl self",
        }[layer].split()
        if ranks > 2:
            settings += ["mpi_yield_when_idle", "1"]
        options = [word for pair in zip(settings[::2], settings[1::2]) for word in ("--mca", *pair)]
        options += ["-n", str(ranks), "--oversubscribe", "--bind-to", "none" if ranks > 2 else "core"]
        mpirun = find_tool("mpirun", "mpirun.openmpi")
        return self.run(ISOLATE, *self.on_two_cpus(f"FI_PROVIDER={PINION}", mpirun, *options, *program))

    def netpipe(self, layer: str, cases: Sequence[Case]) -> list[float]:
        times = []
        for case in cases:
            with tempfile.NamedTemporaryFile("r") as result:
                options = f"-l {case.size} -u {case.size} -p 0 -n {case.count}".split()
                self.mpi(layer, 2, find_tool("NPopenmpi"), *options, "-o", result.name)
                mebibits_per_second = float(result.read().split()[1])
            times.append(case.size * 8e9 / (mebibits_per_second * MIB))
        return times

    def line_ns(self) -> float:
        return self.provider("none", "line", [Case("", 128, 20_000)])[0]

    def take_turns(self, cases: Sequence[Case], subjects: dict[str, Subject]) -> Iterator[Sample]:
        """A hypervisor that moves the CPUs apart changes every time severalfold, so that turn is redone."""
        names = list(subjects)
        turns, spare_turns = 0, 4 * self.repeats
        while turns < self.repeats:
            first = turns % len(names)
            distances = [self.line_ns()]
            samples = []
            for name in names[first:] + names[:first]:
                values = subjects[name](cases)
                if len(values) != len(cases):
                    raise BenchError(f"{name} gave {len(values)} figures for {len(cases)} cases")
                samples += [Sample(c.measure, name, value) for c, value in zip(cases, values)]
                distances.append(self.line_ns())
            if max(distances) > 2 * min(distances) and spare_turns > 0:
                spare_turns -= 1
            else:
                turns += 1
                self.lines_ns.append(distances[0])
                yield from samples

    def providers(self, test: str, ucx_test: str | None = None) -> dict[str, Subject]:
        subjects: dict[str, Subject] = {name: partial(self.provider, name, test) for name in (PINION, "shm")}
        return subjects | ({"UCX": partial(self.ucx, ucx_test)} if ucx_test else {})

    def samples_from(self, *command: Word, seconds: int = 120) -> Iterator[Sample]:
        """For a benchmark that takes its own turns and prints each sample as a line of JSON."""
        lines = [line for line in self.run(*command, seconds=seconds).splitlines() if line.startswith("{")]
        if not lines:
            raise BenchError(f"{command[0]} printed no figures")
        try:
            yield from (Sample(**json.loads(line)) for line in lines)
        except (TypeError, ValueError) as error:
            raise BenchError(f"{command[0]} printed an unreadable figure: {error}") from error


def latency(machine: Machine) -> Iterator[Sample]:
    """tagged latency at 8 B, 4 KiB and 1 MiB"""
    cases = [Case(f"{size_text(n)} tagged latency", n, 3 * round_trips(n)) for n in (8, 4 * KIB, MIB)]
    return machine.take_turns(cases, machine.providers("latency", "tag_lat"))


def rate(machine: Machine) -> Iterator[Sample]:
    """the rate of 8 B tagged messages"""
    case = Case("8 B message rate", 8, 2_000_000)
    for sample in machine.take_turns([case], machine.providers("stream", "tag_bw")):
        sample.value, sample.unit = 1e3 / sample.value, "M/s"
        yield sample


def sizes(machine: Machine) -> Iterator[Sample]:
    """latency at every power of two from 1 B to 16 MiB, for the curves"""
    cases = {size_text(1 << n): Case(size_text(1 << n), 1 << n, round_trips(1 << n)) for n in range(25)}
    for sample in machine.take_turns(list(cases.values()), machine.providers("latency", "tag_lat")):
        sample.curve_bytes = cases[sample.measure].size
        yield sample


def rma(machine: Machine) -> Iterator[Sample]:
    """RMA reads and writes at 8 B and 1 MiB"""
    for test in ("read", "write"):
        cases = [Case(f"{size_text(size)} RMA {test}", size, 2 * round_trips(size)) for size in (8, MIB)]
        yield from machine.take_turns(cases, machine.providers(test))


def netpipe(machine: Machine) -> Iterator[Sample]:
    """NetPIPE under Open MPI at 8 B and 1 MiB"""
    cases = [Case(f"NetPIPE, {size_text(size)}", size, round_trips(size) // 2) for size in (8, MIB)]
    layers = (PINION, "Open MPI sm", "Open MPI UCX")
    return machine.take_turns(cases, {layer: partial(machine.netpipe, layer) for layer in layers})


def alltoall(machine: Machine) -> Iterator[Sample]:
    """an MPI all-to-all of four ranks on two CPUs"""
    program = machine.build / "test/bench/alltoall"
    machine.run("env", "OMPI_CC=cc", "mpicc.openmpi", "-O2", TOP / "test/bench/alltoall.c", "-o", program)

    def time(layer: str, cases: Sequence[Case]) -> list[float]:
        return [float(line) for line in machine.mpi(layer, 4, program, *arguments_of(cases)).split()]

    counts = {8: 10_000, 256 * KIB: 200}
    cases = [
        Case(f"all-to-all of {size_text(size)}, 4 ranks on 2 CPUs", size, counts[size]) for size in counts
    ]
    return machine.take_turns(cases, {layer: partial(time, layer) for layer in (PINION, "Open MPI sm")})


def peers(machine: Machine) -> Iterator[Sample]:
    """memory for each peer, and the cost of polling with idle peers"""
    for test, case in (
        ("connected", Case("resident memory for each of 64 connected local peers", 64, 400)),
        ("unconnected", Case("resident memory for each of 100,000 unconnected peers", 100_000, 1)),
    ):
        yield Sample(case.measure, PINION, machine.provider(PINION, test, [case])[0], "B")
    measure = "empty poll with 64 idle peers"
    for _ in range(min(machine.repeats, 3)):
        for subject, count in ((PINION, 64), ("with one", 1)):
            yield Sample(
                measure, subject, machine.provider(PINION, "idle", [Case(measure, count, 5_000_000)])[0]
            )


def matching(machine: Machine) -> Iterator[Sample]:
    """the cost of a match as the queues grow"""
    yield from machine.samples_from(machine.build / "test/bench/match_bench")

    def time(waiting: int, cases: Sequence[Case]) -> list[float]:
        return machine.provider(PINION, "crowd", [Case(case.measure, waiting, case.count) for case in cases])

    case = Case("8 B latency to a random one of 10,000 waiting receives", 8, 300_000)
    yield from machine.take_turns([case], {PINION: partial(time, 10_000), "to the only one": partial(time, 1)})


def cache(machine: Machine) -> Iterator[Sample]:
    """hits in the registration cache"""
    return machine.samples_from(machine.build / "test/bench/cache_bench")


def verbs(machine: Machine) -> Iterator[Sample]:
    """the verbs link, on Soft-RoCE in the VM"""
    return machine.samples_from(
        sys.executable, TOP / "test/bench/verbs.py", "--build", machine.build, seconds=900
    )


GROUPS: dict[str, Callable[[Machine], Iterator[Sample]]] = {
    group.__name__: group
    for group in (latency, rate, sizes, rma, netpipe, alltoall, peers, matching, cache, verbs)
}
