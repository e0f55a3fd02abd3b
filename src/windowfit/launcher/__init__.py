"""Runs a program behind private proxies, one for each upstream that it is configured to use."""

from windowfit.errors import require_extra

with require_extra("serve", "`windowfit run`"):
    from windowfit.launcher.clients import create_client
    from windowfit.launcher.process import ProgramNotStarted
    from windowfit.launcher.session import run_session
    from windowfit.launcher.summary import SessionSummary

__all__ = ["ProgramNotStarted", "SessionSummary", "create_client", "run_session"]
