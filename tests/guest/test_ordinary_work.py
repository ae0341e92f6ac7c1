"""Everyday tools work under the shipped roles, and meet no denial that a user would be shown."""

import os
import subprocess
import urllib.request
from pathlib import Path

import pytest

from support.agsh import PATIENCE, populate

pytestmark = pytest.mark.long


@pytest.fixture
def work(agsh, tree):
    """Runs a script as an engineer in a new workspace, and returns the lines of its output."""

    def run(script, files=None, add_on=None):
        flags = ["--role", "engineer", *(["--role", add_on] if add_on else []), "--workspace", tree(files)]
        done = agsh.cli("run", *flags, *agsh.run_flags, "--", "bash", "-ec", f"echo $AGSH_RUN_ID\n{script}")
        assert done.returncode == 0, done.stderr
        run_id, *lines = done.stdout.splitlines()
        assert [denial["message"] for denial in agsh.denials(run_id)] == []
        return lines

    return run


@pytest.mark.one_kernel("oldest")
def test_git_commits(work):
    script = """
        git init -q
        git config user.name Alice
        git config user.email alice@example.org
        git add -A
        git commit -qm first
        git status --porcelain
        git show --format=%an --name-only
    """
    assert work(script, {"README": "text\n"}) == ["Alice", "", "README"]


@pytest.mark.slow("newest")
def test_make_builds_with_gcc(work):
    files = {
        "Makefile": "hello: hello.o\n",
        "hello.c": '#include <stdio.h>\nint main(void) { return puts("built") < 0; }\n',
    }
    assert work("make -s -j2 CC=gcc; ./hello", files) == ["built"]


@pytest.mark.slow("newest")
def test_a_python_venv_runs_multiprocessing_and_sqlite(work):
    program = """
import multiprocessing, sqlite3, sys
with multiprocessing.Pool(2) as pool, multiprocessing.Manager() as manager:
    numbers = manager.list(pool.map(abs, [-1, -2, -3]))[:]
database = sqlite3.connect("data.db")
database.executescript("pragma journal_mode = wal; create table numbers (n)")
database.executemany("insert into numbers values (?)", zip(numbers))
database.commit()
print(sys.prefix.endswith(".venv"), *database.execute("select sum(n) from numbers").fetchone())
"""
    script = "/usr/bin/python3 -m venv --without-pip .venv; . .venv/bin/activate; python main.py"
    assert work(script, {"main.py": program}, "python") == ["True 6"]


@pytest.mark.one_kernel("newest")
def test_node_starts_children(work):
    program = """
const { execSync, fork } = require("child_process");
if (process.send) {
    process.send("forked");
} else {
    process.stdout.write(execSync("echo shell"));
    fork(__filename).on("message", (text) => console.log(text));
}
"""
    assert work("node main.js", {"main.js": program}, "node") == ["shell", "forked"]


@pytest.fixture
def rustup():
    """Gives alice the toolchain where rustup puts one."""
    home = populate("/home/alice", {".rustup/toolchains/stable/": "", ".cargo/": ""}, "alice")
    toolchain = home / ".rustup/toolchains/stable"
    subprocess.run(["mount", "--bind", os.environ["AGSH_TOOLCHAIN"], toolchain], check=True)
    yield Path(toolchain)
    subprocess.run(["umount", "--lazy", toolchain], check=True)


@pytest.mark.one_kernel("oldest")
@pytest.mark.only_on("x86_64")
def test_cargo_builds_offline(work, rustup):
    files = {
        "Cargo.toml": '[package]\nname = "hello"\nedition = "2021"\n[profile.dev]\ndebug = false\n',
        "src/main.rs": 'fn main() { println!("built"); }\n',
    }
    assert work(f"PATH={rustup}/bin:$PATH; cargo build -q --offline; target/debug/hello", files, "rust") == ["built"]


def test_tar_and_mv_cross_directories(work):
    script = """
        ln -s file src/deep/link
        tar czf /tmp/src.tgz src
        mkdir out /tmp/unpacked
        tar xzpf /tmp/src.tgz -C out
        tar xzpf /tmp/src.tgz -C /tmp/unpacked
        mv out/src/deep moved
        mv /tmp/unpacked/src out/back
        mv src/deep/file /tmp/file
        cp -a moved copied
        cat copied/link out/back/deep/link /tmp/file
    """
    assert work(script, {"src/deep/file": "text\n"}) == ["text"] * 3


def test_ps_shows_the_runs_processes(work):
    lines = work("sleep 600 & ps aux >/dev/null; ps -ef >/dev/null; pgrep -c -P $$; ps -eo comm=; kill $!")
    assert lines == ["1", "agsh-worker", "bash", "sleep", "ps"]


def test_a_dev_server_on_a_declared_port_is_reached_from_outside(agsh, tree):
    flags = agsh.flags(tree({"index.html": "served"}), 'net.listen = ["127.0.0.1:8123"]')
    script = "echo $AGSH_RUN_ID; exec /usr/bin/python3 -um http.server --bind 127.0.0.1 8123"
    with agsh.start("run", "--role", "engineer", *flags, "--", "sh", "-c", script) as server:
        try:
            run_id = server.stdout.readline().strip()
            assert server.stdout.readline().startswith("Serving HTTP")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert direct.open("http://127.0.0.1:8123/", timeout=PATIENCE).read() == b"served"
        finally:
            server.terminate()
    assert agsh.denials(run_id) == []
