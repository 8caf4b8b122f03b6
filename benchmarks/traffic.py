"""Traffic as the kernel counts it, whichever library sends."""

import contextlib
import os
import socket
import struct


def bytes_sent():
    """What the kernel has counted on this process's TCP sockets. NVLink and InfiniBand pass by them."""
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed meanwhile, or a socket of another protocol
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as one:
                    info = one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
                total += struct.unpack_from("Q", info, 120)[0]  # tcpi_bytes_acked
    return total
