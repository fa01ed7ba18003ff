"""Provides the `condi` command.

`app` declares the commands and their options. `evaluate`, `score` and `demo` do their work, and
each is imported only when its command runs.
"""

from condi.cli.app import main

__all__ = ["main"]
