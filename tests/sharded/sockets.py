import contextlib
import os
from pathlib import Path

LOOPBACK = "0100007F"  # 127.0.0.1, as Linux lists it


def listening_addresses():
    """Of this process's TCP sockets. An IPv4 address may be listed in its IPv6 form."""
    own = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    lines = [x.split() for n in Path("/proc/self/net").glob("tcp*") for x in n.open()]
    listening = [x[1] for x in lines if x[3] == "0A" and f"socket:[{x[9]}]" in own]
    return {x.split(":")[0].removeprefix("0000000000000000FFFF0000") for x in listening}
