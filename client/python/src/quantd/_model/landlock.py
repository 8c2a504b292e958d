"""Has the kernel refuse this process's access to files. See landlock(7)."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_OF_PATH = 1
_NO_NEW_PRIVILEGES = 38
_VERSION_OF_TRUNCATE, _VERSION_OF_TCP = 3, 4
_BIND_AND_CONNECT = 3
_EXECUTE, _WRITE_FILE, _READ_FILE, _TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 14
# Rights to a file. The others are to a folder.
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

LIST = 1 << 3
READ = _READ_FILE | LIST
RUN = READ | _EXECUTE
# To what is there already.
READ_AND_WRITE = READ | _WRITE_FILE | _TRUNCATE
ALL_BUT_RUN = (1 << 15) - 1 - _EXECUTE

_libc = ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes | None) -> int:
    wide = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    if (result := _libc.syscall(number, *wide)) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return int(result)


def restrict(grants: Iterable[tuple[str, int]], tcp: bool) -> None:
    """Leaves this thread, and those that it starts, only these rights at and beneath each path."""
    version = _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    known = (ALL_BUT_RUN | _EXECUTE) & ~(_TRUNCATE if version < _VERSION_OF_TRUNCATE else 0)
    handled = struct.pack("QQ", known, 0 if tcp or version < _VERSION_OF_TCP else _BIND_AND_CONNECT)
    rules = _call(_CREATE_RULESET, handled, len(handled), 0)
    for path, rights in grants:
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError:
            continue
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        rule = struct.pack("=Qi", rights & known & (~0 if is_folder else _OF_FILES), descriptor)
        _call(_ADD_RULE, rules, _RULE_OF_PATH, rule, 0)
        # /proc makes its files anew once nothing has them open, and the rule would then miss them.
        if not path.startswith("/proc/"):
            os.close(descriptor)
    _libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, rules, 0)
    os.close(rules)
