"""The figures that need the kernel. This runs as root in a guest whose clock counts instructions."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import bubblewrap
import work
from disk import MEMORY, WORKSPACE, Root, outside
from effort import amount
from figures import Figure, Sheet

OUT = Path("/out")
CGROUPS = Path("/sys/fs/cgroup")
MANIFEST = 'version = 1\nextends = ["engineer"]\n[fs]\ndeny = ["**/.env"]\n'
LAYERS = """[[programs]]
match = ["meter **"]
drop = ["net", "secrets", "write", "!/**/node_modules", { fs.deny = ["**/private"] }]
[[after]]
read = ["**/customers"]
drop = ["net"]
"""
RUN = ["agsh", "run", "--manifest", "agsh.toml", "--"]
SMALL = "/small"
FILTERED = ["sh", "-c", 'exec "$@" 9</etc/filter', "sh", *bubblewrap.command(WORKSPACE), "--seccomp", "9"]
DEPTHS = {4: f"{WORKSPACE}/src/broker/mod.rs", 8: f"{WORKSPACE}/crates/agsh/src/broker/triggers/sources/mod.rs"}
OPENS = ["meter", "opens", str(amount(20_000, 200)), *DEPTHS.values()]
SEARCH = ["meter", "repeat", str(amount(3)), "--", "sh", "-c", "git status --short && { grep -rs needle . || true; }"]
COMMIT = "git init -q --template= && git add src && git -c user.name=a -c user.email=a commit -qm a"
# One rule is new each time, so the enforcer has not compiled this manifest before.
FIRST_START = """{ cat rules.toml; echo "deny_write = ['$$']"; } > new.toml; agsh run --manifest new.toml -- true"""
LINE = 'pub fn name(tier: Tier) -> String { format!("{tier:?}") } // 64\n'
MIB = 1 << 20


def held_memory() -> int:
    """Bytes that the kernel cannot simply drop, or that some process has mapped."""
    time.sleep(amount(3, 0))
    kib = {name: int(size) for name, size in re.findall(r"(\S+): +(\d+)", Path("/proc/meminfo").read_text())}
    # Free pages on a processor's own list are not in MemFree.
    listed = sum(map(int, re.findall(r"count: +(\d+)", Path("/proc/zoneinfo").read_text())))
    caches = kib["Cached"] + kib["Buffers"] + kib["KReclaimable"] - kib["Shmem"] - kib["Mapped"]
    return (kib["MemTotal"] - kib["MemFree"] - caches - 4 * listed) << 10


def join_a_memory_cgroup() -> None:
    """As every process has under systemd. The kernel then charges for each open file, in a run or not."""
    (CGROUPS / "cgroup.subtree_control").write_text("+memory")
    (CGROUPS / "bench").mkdir()
    (CGROUPS / "bench/cgroup.procs").write_text(str(os.getpid()))


class Bench:
    def __init__(self, names: list[str]) -> None:
        """Takes the peers' figures, which must not pay for agsh's hooks, and then starts the services."""
        self.root = root = Root()
        self.sheet = Sheet(OUT / "figures.json")
        root.write(
            {"agsh.toml": MANIFEST, ".env": "KEY=1\n"}
            | {path.removeprefix(f"{WORKSPACE}/"): LINE * 64 for path in DEPTHS.values()}
        )
        self.bare = root.numbers(*OPENS)
        self.landlock = root.numbers(*OPENS, "--landlock", WORKSPACE)
        root.write({"agsh.toml": MANIFEST} | {f"src/file{n}.rs": LINE * (1 + n) for n in range(20)}, SMALL)
        root.output("sh", "-c", COMMIT, directory=SMALL)
        self.bubblewrap = self.start_time(*bubblewrap.command(SMALL))
        if "tree" in names:
            files = range(amount(2400, 20))
            root.write({f"src/part{n % 12}/module{n % 120}/file{n}.rs": LINE * (1 + n % 64) for n in files})
            # git reads again each file that is as young as its index.
            time.sleep(amount(2, 0))
            root.output("sh", "-c", COMMIT)
            outside("/etc/filter").write_bytes(bubblewrap.seccomp_filter())
            [self.search] = root.numbers(*FILTERED, *SEARCH)
        self.bare_work = {}
        for name in work.WORK.keys() & names:
            work.prepare(root, name, f'{MANIFEST}write = ["{MEMORY}/npm-cache"]\n' if name == "npm" else MANIFEST)
            self.bare_work[name] = work.time(root, name)

        self.memory_before = held_memory()
        self.daemon = subprocess.Popen(root.command("agsh", "daemon", as_root=True), stderr=subprocess.PIPE, text=True)
        assert self.daemon.stderr and any("ready at" in line for line in self.daemon.stderr), "the services failed"
        self.start_time(*RUN)

    def add(
        self,
        what: str,
        ours: float,
        against: str,
        theirs: float,
        unit: str,
        bound: float | None,
        aim: float | None = None,
    ) -> None:
        """Times come in nanoseconds, and sizes in bytes."""
        scale = {"ns": 1, "µs": 1e3, "ms": 1e6, "KiB": 1 << 10, "MiB": MIB}.get(unit, 1)
        self.sheet.add(Figure(what, ours / scale, against, theirs / scale, unit, bound, aim))

    def start_time(self, *wrapper: str, times: int = 20) -> int:
        return self.root.numbers("meter", "repeat", str(amount(times)), "--", *wrapper, "true", directory=SMALL)[0]

    def logged_for(self, name: str, *flags: str) -> int:
        """The bytes that one run of the work adds to the log, less those of a run that does nothing."""

        def size_after(script: str) -> int:
            self.root.output(*RUN[:-1], *flags, "--", "sh", "-ec", script, directory=f"{MEMORY}/{name}")
            return int(json.loads(self.root.output("agsh", "audit", "status", "--json"))["bytes"])

        first, idle, busy = size_after(":"), size_after(":"), size_after(work.WORK[name].script)
        return max(busy - idle - (idle - first), 1)

    def real_work(self, name: str) -> None:
        kind, ours = work.WORK[name], work.time(self.root, name, *RUN)
        assert not self.root.output("agsh", "audit", "tail", "--kind", "events_lost"), "events were lost"
        self.add(kind.what, ours, "bare", self.bare_work[name], "ms", kind.bound, kind.aim)

    def volume(self) -> None:
        work.prepare(self.root, "install", MANIFEST)
        ours, every_change = self.logged_for("install"), self.logged_for("install", "--record")
        self.add("Log written for those 3,000 files", ours, "an event for each change", every_change, "KiB", 0.1, 0.01)

    def opens(self) -> None:
        for depth, ours, theirs, bare in zip(
            DEPTHS, self.root.numbers(*RUN, *OPENS), self.landlock, self.bare, strict=True
        ):
            self.add(f"Added to an open, {depth} components", ours - bare, "Landlock", theirs - bare, "ns", 1, 0.5)
        for depth, ours, bare in zip(DEPTHS, self.root.numbers(*OPENS), self.bare, strict=True):
            self.add(f"The same outside any run, {depth} components", ours - bare, "the bare call", bare, "ns", 0.04)

    def layers(self) -> None:
        """Opens by a program that is under a rule, in a run that has a switch. Each rule has a name at any depth."""
        self.root.write({"layers.toml": MANIFEST + LAYERS})
        under_rules = self.root.numbers(*RUN[:3], "layers.toml", "--", *OPENS)
        for depth, ours, theirs in zip(DEPTHS, under_rules, self.root.numbers(*RUN, *OPENS), strict=True):
            self.add(f"An open under a rule and a switch, {depth} components", ours, "without", theirs, "ns", 1.1)

    def tree(self) -> None:
        [ours] = self.root.numbers(*RUN, *SEARCH)
        self.add("`git status` and `grep -r`", ours, "bubblewrap", self.search, "ms", 1.05, 1)

    def start(self) -> None:
        self.add("`agsh run -- true`", self.start_time(*RUN), "bubblewrap", self.bubblewrap, "ms", 2, 1)

    @contextlib.contextmanager
    def idle(self, count: int, *wrapper: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for _ in range(amount(count)):
                command, pipe = self.root.command(*wrapper, "cat"), subprocess.PIPE
                cat = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0))
                assert cat.stdin and cat.stdout and cat.stdin.write(b"\n") and cat.stdout.readline()
            yield

    def memory_of_each(self, count: int, meanwhile: Callable[[], None] = lambda: None) -> float:
        """What an idle run takes beyond its command, with the `agsh run` that waits for it."""
        before = held_memory()
        with self.idle(10):
            command = (held_memory() - before) / 10
        before = held_memory()
        with self.idle(count, *RUN):
            each = (held_memory() - before) / count - command
            meanwhile()
        return each

    def memory(self) -> None:
        # The ring buffer is both allocated and mapped.
        maps = Path(f"/proc/{self.daemon.pid}/smaps").read_text()
        twice = sum(map(int, re.findall(r"bpf-map\n(?:.*\n)*?Pss: +(\d+)", maps))) << 10
        self.add(
            "Memory of the idle services", held_memory() - self.memory_before - twice, "the budget", 40 * MIB, "MiB", 1
        )
        self.add("Memory of an idle run", self.memory_of_each(20), "the budget", 4 * MIB, "MiB", 1)

    def rules(self) -> None:
        costs = []
        for count in (amount(40), amount(400, 2)):
            rules = [f"src/part{number}/private/*.key" for number in range(count)]
            self.root.write({"rules.toml": MANIFEST.replace('["**/.env"]', json.dumps(["**/.env", *rules]))})
            [first] = self.root.numbers("meter", "repeat", str(amount(3)), "--", "sh", "-ec", FIRST_START)
            opens = self.root.numbers("agsh", "run", "--manifest", "rules.toml", "--", *OPENS)
            costs.append((first, opens[1] - self.bare[1]))
        self.add("A first start with 400 denies", costs[1][0], "with 40", costs[0][0], "ms", 10)
        self.add("Added to an open with 400 denies", costs[1][1], "with 40", costs[0][1], "ns", 10)

    def crowd(self) -> None:
        def measure() -> None:
            costs.append((self.start_time(*RUN), self.root.numbers(*RUN, *OPENS)[1] - self.bare[1]))

        costs: list[tuple[int, int]] = []
        few, many = self.memory_of_each(20, measure), self.memory_of_each(200, measure)
        self.add("A start among 200 live runs", costs[1][0], "among 20", costs[0][0], "ms", 1.25)
        self.add("Added to an open among 200 live runs", costs[1][1], "among 20", costs[0][1], "ns", 1.25)
        self.add("Memory of each of 200 idle runs", many, "of 20", few, "MiB", 1.25)

    def remains(self) -> None:
        def count() -> tuple[int, int]:
            time.sleep(amount(3, 0))
            maps = json.loads(subprocess.check_output(["bpftool", "--json", "map"]))
            return len(maps), sum(1 for _ in os.walk(CGROUPS))

        before = count()
        self.start_time(*RUN, times=300)
        for what, after, earlier in zip(["BPF maps", "Cgroups"], count(), before, strict=True):
            self.add(f"{what} after 300 runs", after, "before", earlier, "", 1)


@contextlib.contextmanager
def profiled(name: str) -> Iterator[None]:
    """Samples the whole guest, once in 100,000 instructions."""
    (OUT / "kallsyms").write_text(Path("/proc/kallsyms").read_text())
    samples = outside(f"/{name}.perf")
    command = ["perf", "record", "-qBa", "--no-bpf-event", "-e", "cpu-clock", "-c", "100000", "-o", str(samples)]
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, "--", "sh", "-c", "echo; read _"], stdin=pipe, stdout=pipe) as perf:
        assert perf.stdout and perf.stdout.readline()
        yield
    (OUT / samples.name).write_bytes(samples.read_bytes())


def main() -> None:
    names = sys.argv[1:]
    join_a_memory_cgroup()
    bench = Bench(names)
    for name in names:
        with profiled(name) if os.environ.get("AGSH_PROFILE") else contextlib.nullcontext():
            bench.real_work(name) if name in work.WORK else getattr(bench, name)()
    bench.daemon.send_signal(signal.SIGTERM)


if __name__ == "__main__":
    main()
