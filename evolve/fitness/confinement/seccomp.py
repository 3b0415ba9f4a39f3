"""seccomp: closes the network, and the few other ways out that Landlock leaves open."""

import ctypes
import errno
import platform
import socket
import struct

from evolve.fitness.confinement.libc import prctl

# System calls have a number on x86-64 and another on ARM64, where some do not exist.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_Calls = dict[str, tuple[int, int | None]]
_DENIED: _Calls = {
    "connect": (42, 203),
    "io_uring_setup": (425, 425),  # it could open sockets unseen
    "ptrace": (101, 117),
    "perf_event_open": (298, 241),
    "bpf": (321, 280),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    # Memory that outlives a worker, in which it could keep answers.
    "shmget": (29, 194),
    "shmat": (30, 196),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "keyctl": (250, 219),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "setxattrat": (463, 463),
}
# Build tools make these calls and stop if they fail, so they succeed and do nothing.
_IGNORED: _Calls = {
    # Children stay in the worker's process group, and so stop and die with it.
    "setpgid": (109, 154),
    "setsid": (112, 157),
    # Landlock does not guard a file's mode or owner.
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "lchown": (94, None),
    "fchown": (93, 55),
    "fchownat": (260, 54),
}
_MAKE_SOCKETS: _Calls = {"socket": (41, 198), "socketpair": (53, 199)}

_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _PRETEND, _DENY = 0x7FFF0000, 0x50000, 0x50000 | errno.EPERM
_X32_CALLS = 0x40000000


def is_supported() -> bool:
    """Return whether the filter can be installed on this machine."""
    try:
        prctl(_PR_SET_SECCOMP, _MODE_FILTER, 0)
    except OSError as error:
        return error.errno == errno.EFAULT and platform.machine() in _MACHINES  # it looked for the filter
    return False


def restrict() -> None:
    """Install the filter in this process."""
    program = b"".join(_filter(*_MACHINES[platform.machine()]))
    instructions = ctypes.create_string_buffer(program)
    header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(instructions)))
    prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header))


def _filter(column: int, architecture: int) -> list[bytes]:
    """Return the filter's BPF instructions. `column` picks this architecture's system call numbers."""
    # CUDA makes a Unix socket as it starts. Without connect, only a datagram one could reach anybody.
    unix_streams_only = [
        _step(_LOAD, _FIRST_ARGUMENT),
        *_unless(socket.AF_UNIX, _DENY),
        _step(_LOAD, _SECOND_ARGUMENT),
        _step(_AND, 0xF),
        *_when(socket.SOCK_STREAM, _step(_RETURN, _ALLOW)),
        *_unless(socket.SOCK_SEQPACKET, _DENY),
        _step(_RETURN, _ALLOW),
    ]
    steps = [_step(_LOAD, _ARCHITECTURE), *_unless(architecture, _DENY), _step(_LOAD, _NUMBER)]
    steps += [_step(_IF_AT_LEAST, _X32_CALLS, skip_if_false=1), _step(_RETURN, _DENY)]
    for calls, action in [
        (_DENIED, [_step(_RETURN, _DENY)]),
        (_IGNORED, [_step(_RETURN, _PRETEND)]),
        (_MAKE_SOCKETS, unix_streams_only),
    ]:
        for numbers in calls.values():
            if (number := numbers[column]) is not None:
                steps += _when(number, *action)
    return [*steps, _step(_RETURN, _ALLOW)]


def _when(value: int, *steps: bytes) -> list[bytes]:
    return [_step(_IF_EQUAL, value, skip_if_false=len(steps)), *steps]


def _unless(value: int, result: int) -> list[bytes]:
    return [_step(_IF_EQUAL, value, skip_if_true=1), _step(_RETURN, result)]


def _step(code: int, value: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
