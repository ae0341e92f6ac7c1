"""Running programs, and mapping files as code."""

from pathlib import Path

import pytest

from support.probe import Probe
from support.processor import LIBRARIES, LOADER

MANIFEST = """extends = ["base"]
fs.write = ["${workspace}"]
[exec]
allow = ["/usr/bin", "bin"]
libraries = ["lib"]
deny = ["/usr/bin/false"]
"""


@pytest.fixture(scope="module")
def run(agsh, tree):
    program, library = Path("/usr/bin/true").read_bytes(), Path(LIBRARIES, "libutil.so.1").read_bytes()
    files = {"program": program, "library.so": library, "script": "#!/usr/bin/true\n"}
    files = {f"{directory}/{name}": content for directory in ("bin", "lib", "data") for name, content in files.items()}
    # The same program, with a loader that is not granted. Both names are as long as the real one.
    loaders = {"data": "data/" + "l" * (len(LOADER) - 5), "lib": "lib/" + "l" * (len(LOADER) - 4)}
    for directory, loader in loaders.items():
        files[loader] = Path(LOADER).read_bytes()
        files[f"bin/loaded-from-{directory}"] = program.replace(LOADER.encode(), loader.encode())
    files |= {"bin/uses-data": "#!data/program\n", "bin/uses-bin": "#!bin/program\n"}
    with Probe(agsh, tree(files), MANIFEST) as probe:
        yield probe


@pytest.mark.parametrize(
    ("denied", "allowed"),
    [
        ("data/program", "bin/program"),
        ("lib/program", "bin/program"),
        ("data/script", "bin/script"),
        ("bin/uses-data", "bin/uses-bin"),
        ("bin/loaded-from-data", "bin/loaded-from-lib"),
        ("/usr/bin/false", "/usr/bin/true"),
        ("/bin/false", "/bin/true"),
    ],
)
def test_only_a_granted_program_runs(run, denied, allowed):
    assert run.attempt(f"spawn('{denied}')") == "EACCES"
    assert run.value(f"spawn('{allowed}')") == 0


def test_a_descriptor_or_a_link_is_judged_as_its_file(run):
    by_descriptor = "in_child(lambda: os.execve(os.open('%s/program', os.O_RDONLY), ['x'], {}))"
    assert [run.attempt(by_descriptor % directory) for directory in ("data", "bin")] == ["EACCES", "ok"]
    assert run.attempt("os.symlink('../data/program', 'bin/link'); spawn('bin/link')") == "EACCES"
    assert run.attempt("os.symlink('../bin/program', 'data/link'); spawn('data/link')") == "ok"


def test_the_loader_is_no_way_to_run_a_program(run, agsh):
    assert run.attempt(f"spawn('{LOADER}', 'lib/program')") == "EACCES"
    with Probe(agsh, run.workspace, MANIFEST.replace('"bin"]', f'"bin", "{LOADER}"]')) as granted:
        programs = ("./bin/program", "./data/program", "/usr/bin/false")
        assert [granted.value(f"spawn('{LOADER}', '{program}')") for program in programs] == [0, 127, 127]


MAPPINGS = {
    "mmap": "mmap.mmap(f, 4096, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)",
    "mprotect": "syscall(SYS_mprotect, syscall(SYS_mmap, 0, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE, f, 0), 4096, 5)",
    "READ_IMPLIES_EXEC": "in_child(lambda: (syscall(SYS_personality, 0x400000), "
    "syscall(SYS_mmap, 0, 4096, 1, mmap.MAP_PRIVATE, f, 0)))",
}


@pytest.mark.parametrize("way", MAPPINGS)
def test_only_a_granted_file_is_mapped_as_code(run, way):
    assert run.attempt(f"f = os.open('data/library.so', 0); {MAPPINGS[way]}") == "EACCES"
    assert run.attempt(f"f = os.open('lib/library.so', 0); {MAPPINGS[way]}") == "ok"
    assert run.attempt(f"f = os.memfd_create('m'); os.ftruncate(f, 4096); {MAPPINGS[way]}") == "EACCES"


def test_only_a_granted_library_loads(run):
    assert run.value("[libc.dlopen(path, 2) != 0 for path in (b'./data/library.so', b'./lib/library.so')]") == [
        False,
        True,
    ]


def test_data_and_anonymous_code_can_be_mapped(run):
    assert run.attempt("mmap.mmap(os.open('data/library.so', 0), 4096, mmap.MAP_PRIVATE, mmap.PROT_READ)") == "ok"
    assert run.attempt("mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 7)") == "ok"
    assert (
        run.attempt(
            "syscall(SYS_mprotect, syscall(SYS_mmap, 0, 4096, 3, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0), 4096, 5)"
        )
        == "ok"
    )


def test_a_memory_file_never_runs(run):
    copy = "f = os.memfd_create('copy'); os.write(f, open('bin/program', 'rb').read())"
    assert run.attempt(f"{copy}; in_child(lambda: os.execve(f, ['x'], {{}}))") == "EACCES"
    assert run.attempt(f"{copy}; spawn(f'/proc/self/fd/{{f}}')") == "EACCES"
    denial = run.agsh.denials(run.run_id)[-1]
    assert "memfd:copy" in denial["target"] and "a memory file can never be run" in denial["message"]
