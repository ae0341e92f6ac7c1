"""A run's proxy, for clients in the tests' own process. In the Landlock tier, whoever has its password can use it."""

import contextlib
import ssl
from types import SimpleNamespace

from support.session import Session


@contextlib.contextmanager
def proxied_run(agsh, workspace, rules, **options):
    with Session(agsh, workspace, f'extends = ["engineer"]\n{rules}', **options) as mcp:
        told = mcp.result("exec_command", argv=["printenv", "HTTPS_PROXY", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"])
        proxy, ca = told["stdout"].split()
        context = ssl.create_default_context(cafile=ca)
        yield SimpleNamespace(mcp=mcp, proxy=proxy, ca=ca, context=context, events=lambda kind: mcp.events(agsh, kind))
