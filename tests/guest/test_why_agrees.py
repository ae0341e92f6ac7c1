"""`agsh why` and the kernel give the same answers."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.guest import KERNEL
from support.probe import Probe

pytestmark = pytest.mark.long

DIRECTORIES = ["", "a/", "a/b/", "lib é/", "a/long-directory-name-of-over-32-bytes/"]
NAMES = ["a.txt", ".env", "ab", "b.key"]
PIECES = ["a", "b", "*", "**", "?b", "*.{txt,key}", "[a-b]*", ".env*", "lib é", "long-directory-*-bytes"]
ATTEMPTS = {
    "read": "os.close(os.open(%r, os.O_RDONLY))",
    "write": "os.close(os.open(%r, os.O_WRONLY | os.O_CREAT))",
    "exec": "spawn(%r)",
}


def why(agsh, probe, operation, target):
    status = agsh.cli("why", *probe.flags, operation, target).returncode
    assert status in (0, 1)
    return status == 0


def compare(agsh, probe, kernel):
    with ThreadPoolExecutor(2) as pool:
        explained = dict(zip(kernel, pool.map(lambda question: why(agsh, probe, *question), kernel), strict=True))
    assert explained == kernel
    assert set(kernel.values()) == {True, False}


def test_on_random_rules_about_files(agsh, tree):
    """Each series of kernels gets other rules."""
    rng = random.Random(str(KERNEL))
    files = [directory + name for directory in DIRECTORIES for name in NAMES]
    workspace = tree(dict.fromkeys(files, "#!/usr/bin/true\n"))

    def globs(count, *more):
        patterns = ["/".join(rng.choices(PIECES, k=rng.randint(1, 3))) for _ in range(count)]
        return json.dumps([*patterns, *more], ensure_ascii=False)

    manifest = f"""extends = ["base"]
[fs]
read = {globs(3)}
write = {globs(3, "a")}
deny_write = {globs(2)}
deny = {globs(2, "**/.env", "!a/b/**")}
[exec]
allow = {globs(3, "/usr/bin")}
deny = {globs(1)}
"""
    questions = [(operation, f"{workspace}/{name}") for name in files for operation in ATTEMPTS]
    questions += [("write", f"{workspace}/{directory}new") for directory in DIRECTORIES]
    with Probe(agsh, workspace, manifest) as probe:
        outcomes = {question: probe.attempt(ATTEMPTS[question[0]] % question[1]) for question in questions}
        assert set(outcomes.values()) == {"ok", "EACCES"}
        # Each question costs a start of agsh, so ask about as many of each outcome, not about all.
        kernel = {}
        for outcome in ("ok", "EACCES"):
            chosen = [question for question in questions if outcomes[question] == outcome]
            kernel |= dict.fromkeys(rng.sample(chosen, min(8, len(chosen))), outcome == "ok")
        compare(agsh, probe, kernel)


def test_on_both_sides_of_the_depth_where_the_fast_path_of_the_walk_ends(agsh, tree):
    """The fast path takes 12 components, counted from the root of the file system."""
    workspace = tree({"d/" * depth + name: "" for depth in range(14) for name in ("a.txt", "b.key")})
    root = next(directory for directory in workspace.parents if directory.is_mount())
    files = [path for path in workspace.rglob("*.*") if 11 <= len(path.relative_to(root).parts) <= 14]
    assert len(files) == 8
    with Probe(agsh, workspace, 'extends = ["base"]\nexec.allow = ["/usr/bin"]\nfs.read = ["**/*.txt"]') as probe:
        outcomes = {path: probe.attempt(ATTEMPTS["read"] % str(path)) for path in files}
        assert outcomes == {path: "ok" if path.suffix == ".txt" else "EACCES" for path in files}
        compare(agsh, probe, {("read", str(path)): outcome == "ok" for path, outcome in outcomes.items()})


@pytest.mark.slow("newest")
def test_on_addresses(agsh, tree):
    manifest = """extends = ["base"]
exec.allow = ["/usr/bin"]
[net]
connect = ["127.0.0.0/24:9-11", "udp://[::1]:9"]
listen = ["127.0.0.1:4100-4101"]
deny = ["127.0.0.3:*"]
"""
    peers = ["127.0.0.1:9", "127.0.0.1:12", "127.0.1.1:9", "127.0.0.3:9", "[::1]:9", "[::ffff:127.0.0.2]:11"]
    questions = [("connect", peer) for peer in [*peers, "udp://[::1]:9", "udp://127.0.0.1:9"]]
    questions += [("listen", own) for own in ["127.0.0.1:4101", "127.0.0.1:0", "0.0.0.0:4100"]]
    with Probe(agsh, tree(), manifest) as probe:

        def is_allowed(operation, target):
            host, port = target.removeprefix("udp://").rsplit(":", 1)
            family = socket.AF_INET6 if "[" in host else socket.AF_INET
            kind = socket.SOCK_DGRAM if "udp" in target else socket.SOCK_STREAM
            call = "connect" if operation == "connect" else "bind"
            outcome = probe.attempt(f"socket.socket({family:d}, {kind:d}).{call}({(host.strip('[]'), int(port))!r})")
            assert outcome in ("ok", "ECONNREFUSED", "EACCES")
            return outcome != "EACCES"

        compare(agsh, probe, {question: is_allowed(*question) for question in questions})
