"""Services that stop with no live run leave nothing in the kernel. This sorts last, since loading again is slow."""

from pathlib import Path

from support.agsh import Agsh, eventually


def test_the_programs_stay_only_while_a_run_needs_them(agsh, tree):
    places = [Path("/sys/fs/bpf/agsh"), Path("/sys/fs/cgroup/agsh")]
    with agsh.start("run", *agsh.flags(tree(), 'extends = ["reviewer"]'), "--", "sh", "-c", "echo; read _") as run:
        run.stdout.readline()
        # After the test of an upgrade the services are of another build, and going back would load the programs again.
        same = Agsh(agsh.scratch, binary=Path(f"/proc/{agsh.services()['enforcer']}/exe").readlink().with_name("agsh"))
        agsh.stop()
        assert all(place.exists() for place in places)
    eventually(lambda: same.runs() == [], "the run has ended")
    agsh.stop()
    assert not any(place.exists() for place in places)
