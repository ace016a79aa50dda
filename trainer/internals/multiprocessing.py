"""The private API of `multiprocessing` that we use, from Python 3.14 on."""

import multiprocessing
import sys


def fork_by_default() -> None:
    """Make `fork` the default start method on Linux, as it was before Python 3.14.

    After the public `set_start_method`, the user's script could no longer call that function.
    """
    if sys.platform == "linux" and sys.version_info >= (3, 14):
        default = multiprocessing.context._default_context
        vars(default)["_default_context"] = multiprocessing.get_context("fork")
