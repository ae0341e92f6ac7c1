"""How much work the benchmarks do. With `--brief` it is just enough to show that each of them still runs."""

import os

IS_BRIEF = bool(os.environ.get("AGSH_BRIEF"))


def amount(full: int, brief: int = 1) -> int:
    return brief if IS_BRIEF else full
