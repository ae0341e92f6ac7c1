"""An outside check: CPython's own tests of files and processes give the same results bare and sandboxed."""

import json
import subprocess
from collections import Counter
from pathlib import Path

from support.agsh import as_user

MODULES = ["test_os", "test_shutil", "test_tempfile"]
REPORT = ["/usr/bin/python3", "report.py"]
ROLES = 'extends = ["engineer", "python"]\n'
# Only a hang takes this long.
TIMEOUT = 1500

# Each test that passes bare and fails sandboxed, with the grant that it needs and the roles lack.
LISTENS = 'net.listen = ["127.0.0.1:0"]'
EXPECTED = {
    "test_os.Pep383Tests.test_listdir": 'fs.read = ["/"]',
    "test_os.TestSendfile.test_invalid_offset": LISTENS,
    "test_os.TestSendfile.test_keywords": LISTENS,
    "test_os.TestSendfile.test_offset_overflow": LISTENS,
    "test_os.TestSendfile.test_send_at_certain_offset": LISTENS,
    "test_os.TestSendfile.test_send_whole_file": LISTENS,
}


def outcomes(agsh, tree, names, manifest=None):
    """Each test's outcome and its detail, as alice. Without a manifest there is no sandbox."""
    place = tree({"report.py": Path(__file__).with_name("report.py").read_text()})
    if manifest:
        done = agsh.run(place, manifest, *REPORT, *names, timeout=TIMEOUT)
    else:
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT}
        env = {**agsh.env, "HOME": "/home/alice"}
        done = subprocess.run([*REPORT, *names], cwd=place, env=env, **as_user("alice"), **options)
    assert done.returncode == 0, done.stderr
    found = json.loads((place / "outcomes.json").read_text())
    print("sandboxed" if manifest else "bare", dict(Counter(outcome for outcome, _ in found.values())))
    return {name.removeprefix("test."): result for name, result in found.items()}


def test_only_known_tests_differ(agsh, tree):
    bare, sandboxed = outcomes(agsh, tree, MODULES), outcomes(agsh, tree, MODULES, ROLES)
    assert bare.keys() == sandboxed.keys()
    assert sum(outcome == "passed" for outcome, _ in bare.values()) > 400
    differences = {name: (bare[name][0], sandboxed[name][0]) for name in bare if bare[name][0] != sandboxed[name][0]}
    surprises = {name: (bare[name], sandboxed[name]) for name in differences.keys() - EXPECTED.keys()}
    assert differences == dict.fromkeys(EXPECTED, ("passed", "failed")), surprises


def test_the_grants_explain_those_differences(agsh, tree):
    granted = outcomes(agsh, tree, EXPECTED, ROLES + "\n".join(sorted(set(EXPECTED.values()))))
    assert granted == {name: ["passed", ""] for name in EXPECTED}
