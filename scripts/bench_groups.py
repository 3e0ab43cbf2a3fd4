"""The measurements of scripts/bench. Each group yields one sample for each subject, figure and turn."""

import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

TOP = Path(__file__).resolve().parent.parent
CONDA = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pinion/conda"
ISOLATE = TOP / "test/isolate"  # UCX and mpirun listen on every interface
KIB = 1 << 10
MIB = 1 << 20
PINION = "pinion"
UCX = "UCX"
FAR_NS = 150  # a bare cache line takes less than this between CPUs that share a cache
SHORT_TURNS = 5  # of each launch


class BenchError(Exception):
    pass


@dataclass
class Sample:
    measure: str
    subject: str
    value: float
    unit: str = "ns"
    curve_bytes: int | None = None  # for a point of the curves
    placement: str = ""  # "near" or "far", for what depends on the distance between the two CPUs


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
    """Enough for about 2 ms."""
    return max(4, 1_000_000 // (150 + size // 10))


def placement_of(lines_ns: Sequence[float]) -> str | None:
    """None if the CPUs moved meanwhile, or something else ran on them."""
    if max(lines_ns) < FAR_NS:
        return "near"
    return "far" if FAR_NS <= min(lines_ns) and max(lines_ns) < 2 * min(lines_ns) else None


def rotated(names: Sequence[str], turn: int) -> list[str]:
    return [*names[turn % len(names) :], *names[: turn % len(names)]]


def time_case(pair: "subprocess.Popen[str]", case: Case) -> list[float]:
    """The figure, and the bare cache line's time before and after it."""
    assert pair.stdin and pair.stdout
    print(*arguments_of([case]), file=pair.stdin, flush=True)
    answer = pair.stdout.readline() if select.select([pair.stdout], [], [], 60)[0] else ""
    if len(answer.split()) != 3:
        raise BenchError(f"no figure for {case.measure} from: {pair.args!r}")
    return [float(word) for word in answer.split()]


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

    def start_pair(self, subject: str, test: str, settings: Sequence[str]) -> "subprocess.Popen[str]":
        """Two processes that run each case that they are given, and end with their input."""
        bench = self.build / "test/bench"
        program: list[Word] = [bench / "ucx_bench"]
        if subject != UCX:
            program = [f"FI_PROVIDER={subject}", bench / "fabric_bench", subject]
        command = [ISOLATE, *self.on_two_cpus(*settings, *program, test, "-")]
        return subprocess.Popen(
            command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def take_short_turns(
        self, test: str, cases: Sequence[Case], subjects: Sequence[str], *settings: str
    ) -> Iterator[Sample]:
        """All subjects are up at once, and take turns of milliseconds. Each launch gives one sample for each
        placement that it met, since the turns of one launch share its pages and are not independent."""
        for _ in range(self.repeats):
            figures: dict[tuple[str, str, str], list[float]] = {}
            with ExitStack() as stack:
                pairs = {name: stack.enter_context(self.start_pair(name, test, settings)) for name in subjects}
                try:
                    for turn, case in product(range(SHORT_TURNS), cases):
                        answers = {name: time_case(pairs[name], case) for name in rotated(subjects, turn)}
                        lines_ns = [ns for answer in answers.values() for ns in answer[1:]]
                        if placement := placement_of(lines_ns):
                            self.lines_ns.append(median(lines_ns))
                            for name in subjects:
                                figures.setdefault((case.measure, name, placement), []).append(answers[name][0])
                except BaseException:
                    for pair in pairs.values():
                        pair.terminate()
                    raise
            for case, name, placement in product(cases, subjects, ("near", "far")):
                if values := figures.get((case.measure, name, placement)):
                    yield Sample(case.measure, name, median(values), placement=placement)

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
        """For subjects that are launched for each turn. A turn in which the CPUs moved is redone."""
        turns, spare_turns = 0, 2 * self.repeats
        while turns < self.repeats and spare_turns >= 0:
            lines_ns = [self.line_ns()]
            values = {}
            for name in rotated(list(subjects), turns):
                values[name] = subjects[name](cases)
                if len(values[name]) != len(cases):
                    raise BenchError(f"{name} gave {len(values[name])} figures for {len(cases)} cases")
                lines_ns.append(self.line_ns())
            if placement := placement_of(lines_ns):
                turns += 1
                for name in subjects:
                    for case, value in zip(cases, values[name]):
                        yield Sample(case.measure, name, value, placement=placement)
            else:
                spare_turns -= 1

    def samples_from(self, *command: Word, seconds: int = 120) -> Iterator[Sample]:
        """For a benchmark that takes its own turns and prints each sample as a line of JSON."""
        lines = [line for line in self.run(*command, seconds=seconds).splitlines() if line.startswith("{")]
        if not lines:
            raise BenchError(f"{command[0]} printed no figures")
        try:
            yield from (Sample(**json.loads(line)) for line in lines)
        except (TypeError, ValueError) as error:
            raise BenchError(f"{command[0]} printed an unreadable figure: {error}") from error


TAGGED = (PINION, "shm", UCX)


def latency(machine: Machine) -> Iterator[Sample]:
    """tagged latency at 8 B, 4 KiB and 1 MiB"""
    cases = [Case(f"{size_text(n)} latency", n, round_trips(n)) for n in (8, 4 * KIB, MIB)]
    return machine.take_short_turns("latency", cases, TAGGED)


def rate(machine: Machine) -> Iterator[Sample]:
    """the rate of 8 B tagged messages"""
    for test, measure in (("window", "8 B message rate"), ("stream", "8 B message rate, never answered")):
        for sample in machine.take_short_turns(test, [Case(measure, 8, 40_000)], TAGGED):
            sample.value, sample.unit = 1e3 / sample.value, "M/s"
            yield sample


def curve(machine: Machine, test: str) -> Iterator[Sample]:
    lengths = sorted([1 << n for n in range(3, 23)] + [12 * KIB, 24 * KIB, 48 * KIB])
    cases = {size_text(length): Case(size_text(length), length, round_trips(length)) for length in lengths}
    for sample in machine.take_short_turns(test, list(cases.values()), TAGGED):
        sample.curve_bytes = cases[sample.measure].size
        yield sample


def sizes(machine: Machine) -> Iterator[Sample]:
    """latency from 8 B to 4 MiB"""
    return curve(machine, "latency")


def used(machine: Machine) -> Iterator[Sample]:
    """latency from 8 B to 4 MiB, with buffers written and read"""
    return curve(machine, "used")


def denied(machine: Machine) -> Iterator[Sample]:
    """latency without cross-memory attach"""
    cases = [Case(f"{size_text(n)} latency, attach denied", n, round_trips(n)) for n in (64 * KIB, MIB)]
    return machine.take_short_turns("latency", cases, TAGGED, "BENCH_DENY_ATTACH=1")


def rma(machine: Machine) -> Iterator[Sample]:
    """RMA reads and writes at 8 B and 1 MiB"""
    for test in ("read", "write"):
        cases = [Case(f"{size_text(size)} RMA {test}", size, round_trips(size)) for size in (8, MIB)]
        yield from machine.take_short_turns(test, cases, (PINION, "shm"))


def netpipe(machine: Machine) -> Iterator[Sample]:
    """NetPIPE under Open MPI at 8 B and 1 MiB"""
    cases = [Case(f"NetPIPE, {size_text(size)}", size, 5 * round_trips(size)) for size in (8, MIB)]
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
    for group in (latency, rate, sizes, used, denied, rma, netpipe, alltoall, peers, matching, cache, verbs)
}
