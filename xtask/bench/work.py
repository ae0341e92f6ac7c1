"""Real work, which mostly writes and starts programs. Each kind has a workspace of its own on tmpfs."""

import io
import os
import subprocess
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic_ns

from disk import MEMORY, TOP, Root, outside
from effort import IS_BRIEF, amount

FILES = amount(3000, 100)
CONFIGURE = f"""i=0
while [ $i -lt {amount(500, 2)} ]; do
    echo "#define HAVE_$i 1" > conftest.tmp; mv conftest.tmp conftest.h; cat conftest.h; i=$((i + 1))
done"""
NPM_CI = f"node /usr/lib/node_modules/npm/bin/npm-cli.js ci --offline --no-audit --cache {MEMORY}/npm-cache"


def pack_packages(workspace: Path) -> None:
    """Packages of 30 small files in three directories each."""
    with tarfile.open(workspace / "packages.tar", "w") as archive:
        for number in range(FILES):
            directory = f"package-{number // 30}/" + ["", "lib", "lib/internal"][number // 10 % 3]
            if number % 10 == 0:
                entry = tarfile.TarInfo(directory)
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(entry)
            content = f"export const value = {number};\n".encode() * (1 + number % 40)
            entry = tarfile.TarInfo(os.path.join(directory, f"module-{number}.js"))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def unpack_toolchain(workspace: Path) -> None:
    archive = Path(os.environ["AGSH_TOOLCHAINS"]) / f"{workspace.name}.tar"
    subprocess.run(["tar", "--extract", "--skip-old-files", "--file", archive, "--directory", TOP], check=True)


@dataclass
class Work:
    what: str
    script: str
    times: int
    bound: float | None = None
    aim: float | None = None
    prepare: Callable[[Path], None] = lambda _: None


def install(directory: str) -> str:
    return f"mkdir {directory}; tar -xf packages.tar -C {directory}; rm -r {directory}"


WORK = {
    "install": Work("Unpacking and removing 3,000 files", install("node_modules"), 3, 1.5, 1.15, pack_packages),
    "unpack": Work("The same where undo keeps copies", install("vendor"), 3, prepare=pack_packages),
    "configure": Work("A loop like a configure script", CONFIGURE, 2, 1.25, 1.08),
    "npm": Work("`npm ci`", f"{NPM_CI}; rm -r node_modules", 1, 1.1, 1.03, unpack_toolchain),
    "build": Work("A C build", "make; rm *.o *.so", 1, 1.1, 1.03, unpack_toolchain),
}


def prepare(root: Root, name: str, manifest: str) -> None:
    workspace = outside(f"{MEMORY}/{name}")
    workspace.mkdir(exist_ok=True)
    (workspace / "agsh.toml").write_text(manifest)
    WORK[name].prepare(workspace)
    root.give_away(MEMORY)


def time(root: Root, name: str, *wrapper: str) -> int:
    """The nanoseconds from the wrapper's start to its end, less those for an empty script."""
    if IS_BRIEF:
        began = monotonic_ns()
        root.output(*wrapper, "sh", "-ec", WORK[name].script, directory=f"{MEMORY}/{name}")
        return monotonic_ns() - began

    def repeat(script: str) -> int:
        words = ["meter", "repeat", str(WORK[name].times), "--", *wrapper, "sh", "-ec", script]
        return root.numbers(*words, directory=f"{MEMORY}/{name}")[0]

    return repeat(WORK[name].script) - repeat(":")
