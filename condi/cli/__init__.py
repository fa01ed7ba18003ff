"""Provides the `condi` command.

`app` declares the commands and their options. `commands` and `demo` do the work of `eval`, `score`
and `demo`, and are imported only when one of those runs.
"""

from condi.cli.app import main

__all__ = ["main"]
