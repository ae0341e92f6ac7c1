"""Packs what `npm ci` and a C build need into archives, in the directory that is named. A guest unpacks them."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from effort import IS_BRIEF

NPM = "npm@11.19.1"
# About 100 packages, or one.
DEPENDENCIES = {"ms": "2.1.3"} if IS_BRIEF else {"@modelcontextprotocol/server-filesystem": "2026.8.31"}
LUA_CRATE = """package = { name = "lua", edition = "2021" }
lib.path = "lib.rs"
dependencies.lua-src = "=551.1.1"
"""
MAKEFILE = "liblua.so: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -shared -o $@ $^\nCFLAGS = -fPIC\n"
STARTUP_FILES = ["crti.o", "crtn.o", "crtbeginS.o", "crtendS.o", "libgcc.a", "libgcc_s.so", "libgcc_s.so.1"]
STARTUP_FILES += ["libc.so", "libc_nonshared.a", "liblto_plugin.so"]


def output(*words: str | Path, cwd: Path | None = None) -> str:
    return subprocess.check_output(words, cwd=cwd, text=True).strip()


def add_files(archive: tarfile.TarFile, files: list[str], programs: list[str]) -> None:
    """Adds each at its own path, and the programs' libraries too."""
    libraries = re.findall(r"(/\S+) \(0x", output("ldd", *programs))
    for path in sorted({os.path.normpath(path) for path in [*files, *libraries]}):
        archive.add(Path(path).resolve(), path)


def pack_npm(archive: tarfile.TarFile, scratch: Path) -> None:
    npm = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    output(*npm, "--prefix", scratch / "npm", NPM)
    archive.add(scratch / "npm/node_modules/npm", "/usr/lib/node_modules/npm")
    archive.add(os.environ["AGSH_NODE"], "/usr/bin/node")
    add_files(archive, [], [os.environ["AGSH_NODE"]])
    project = scratch / "project"
    project.mkdir()
    (project / "package.json").write_text(json.dumps({"dependencies": DEPENDENCIES}))
    # Without each package's address in the lock file, npm would have to ask the registry for it.
    output(*npm, "--omit-lockfile-registry-resolved=false", "--cache", scratch / "cache", cwd=project)
    archive.add(scratch / "cache/_cacache", "/memory/npm-cache/_cacache")
    for name in ["package.json", "package-lock.json"]:
        archive.add(project / name, f"/memory/npm/{name}")


def pack_build(archive: tarfile.TarFile, scratch: Path) -> None:
    (scratch / "Cargo.toml").write_text(LUA_CRATE)
    output("cargo", "vendor", "--quiet", "--manifest-path", scratch / "Cargo.toml", scratch / "vendor")
    [lua] = (scratch / "vendor/lua-src").glob("lua-5.4.*")
    (lua / "Makefile").write_text(MAKEFILE)
    for source in lua.glob("*.c"):
        if IS_BRIEF and source.name != "lzio.c":
            source.unlink()
    archive.add(lua, "/memory/build")
    headers = re.findall(r"/usr/\S+", output("cc", "-M", *(source.name for source in lua.glob("*.c")), cwd=lua))
    programs = [f"/usr/bin/{name}" for name in ["as", "cc", "ld", "make"]]
    programs += [output("cc", f"-print-prog-name={name}") for name in ["cc1", "collect2", "lto-wrapper"]]
    libraries = [output("cc", f"-print-file-name={name}") for name in STARTUP_FILES]
    add_files(archive, [*headers, *programs, *libraries], programs)


def main() -> None:
    for name, pack in [("npm", pack_npm), ("build", pack_build)]:
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(Path(sys.argv[1]) / f"{name}.tar", "w") as archive:
            archive.dereference = True
            pack(archive, Path(scratch))


if __name__ == "__main__":
    main()
