"""Runs a rank's program, and tells the launcher when and how it ends.

The exit status would come too late: a process of a JAX job, even one that has failed, first waits
five minutes for the others to end.

Usage: runner.py NOTES_FD (SCRIPT | -m MODULE | -c CODE) [ARGUMENT]...
"""

import atexit
import builtins
import contextlib
import io
import json
import os
import pkgutil
import runpy
import sys
import types
from pathlib import Path


def _run(option: str, *arguments: str) -> None:
    """As `python option *arguments` does. runpy's public calls lend `__main__` only for a while."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    run_as_main = vars(runpy)["_run_module_as_main"]
    if not sys.flags.safe_path:
        folders = {"-m": os.getcwd(), "-c": ""}
        sys.path[0] = folders.get(option, os.path.dirname(os.path.realpath(option)))
    sys.argv = [option, *arguments[option in ("-m", "-c") :]]
    if option == "-m":
        run_as_main(arguments[0])
    elif option == "-c":
        exec(arguments[0], vars(main))
    elif pkgutil.get_importer(option):  # A folder or a zip file.
        sys.path[: not sys.flags.safe_path] = [os.path.abspath(option)]
        run_as_main("__main__", alter_argv=False)
    else:
        path = main.__file__ = os.path.abspath(option)
        source = Path(option).read_bytes()
        exec(pkgutil.read_code(io.BytesIO(source)) or compile(source, path, "exec"), vars(main))


def _status(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)


def _reason(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return "" if isinstance(error.code, int) else str(error.code)
    return f"{type(error).__name__}: {error}"


def _main() -> None:
    pid, notes = os.getpid(), int(sys.argv[1])
    os.environ["JAX_EP_NOTES"] = f"{pid} {notes}"  # For jax_ep._job.launcher_notes.

    def tell(status: int, why: str = "") -> None:
        if os.getpid() == pid:  # And not a fork.
            with contextlib.suppress(OSError):
                os.write(notes, json.dumps({"ended": status, "why": why}).encode() + b"\n")

    try:
        _run(*sys.argv[2:])
    except BaseException as error:
        if status := _status(error):
            tell(status, _reason(error))
        else:
            atexit.register(tell, 0)
        raise
    atexit.register(tell, 0)  # After the program's threads have ended.


if __name__ == "__main__":
    _main()
