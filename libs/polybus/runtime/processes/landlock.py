"""Runs a program that cannot read some files: `python landlock.py FILE... -- PROGRAM ARGUMENT...`.

Linux's Landlock needs no privileges, and holds for all that the program starts. It also closes the memory and the
environment of the user's other processes to it.
"""

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_READ_FILE, _REFER = 1 << 2, 1 << 13
_GET_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITIES_VERSION_3 = 0x20080522
_FILE_CAPABILITIES = 0b1111  # CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH and FOWNER
_libc = ctypes.CDLL(None, use_errno=True)


def is_available() -> bool:
    """Version 1 would also forbid moving any file to another directory."""
    return sys.platform == "linux" and int(_libc.syscall(_CREATE_RULESET, None, 0, _GET_VERSION)) >= 2


def command_prefix(files: Iterable[Path | str]) -> list[str]:
    """What to put before a command, so that it cannot read these files or anything in these folders."""
    return [sys.executable, "-I", "-S", __file__, *map(str, files), "--"]


def deny_reading(files: Collection[Path]) -> None:
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, struct.pack("=Q", _READ_FILE | _REFER), 8, 0))
    _allow(ruleset, Path("/"), _REFER)  # the kernel refuses a move or link that would make a file readable
    for path in _all_but({file.expanduser().resolve() for file in files}):
        with contextlib.suppress(OSError):  # it has gone, or is of a kind that takes no rule
            _allow(ruleset, path, _READ_FILE)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)
    _drop_capabilities()


def _drop_capabilities() -> None:
    """With CAP_SYS_ADMIN or CAP_PERFMON, root could read other processes' variables in spite of Landlock."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_VERSION_3, 0))
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable, for the first 32 and for the rest
    _checked(_libc.capget(header, sets))
    effective, permitted = sets[0] & _FILE_CAPABILITIES, sets[1] & _FILE_CAPABILITIES
    _checked(_libc.capset(header, (ctypes.c_uint32 * 6)(effective, permitted)))


def _all_but(files: set[Path]) -> Iterator[Path]:
    """Landlock can only allow. So these are the other entries of each directory above the files, as they are now."""
    above = {directory for file in files for directory in file.parents}
    for directory in above:
        if directory in files or not files.isdisjoint(directory.parents):  # all that it holds is hidden
            continue
        with contextlib.suppress(OSError):
            yield from set(directory.iterdir()) - above - files


def _allow(ruleset: int, path: Path, access: int) -> None:
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        _checked(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0))
    finally:
        os.close(descriptor)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    end = sys.argv.index("--")
    deny_reading([Path(name) for name in sys.argv[1:end]])
    os.execv(sys.argv[end + 1], sys.argv[end + 1 :])
