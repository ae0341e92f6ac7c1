"""Compiles the Python files of some directories as pytest and Python would, without importing any.

The tests of a guest load BPF programs, so not even pytest's collection may run on this machine.
"""

import py_compile
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# pytest has no public way to do this. tests/requirements.txt pins its version.
from _pytest.assertion import rewrite

# Stands in for both pytest's configuration and its state: no option is set, and nothing is traced.
DEFAULTS: Any = SimpleNamespace(getini=lambda _: False, trace=lambda _: None)

for path in (path for directory in sys.argv[1:] for path in Path(directory).glob("*.py")):
    py_compile.compile(str(path), doraise=True)
    status, code = rewrite._rewrite_test(path, DEFAULTS)
    rewrite._write_pyc(DEFAULTS, code, status, rewrite.get_cache_dir(path) / (path.stem + rewrite.PYC_TAIL))
