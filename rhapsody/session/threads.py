"""Whether the script's other threads are at work, as the kernel sees them.

Their stacks would not tell: a thread that was just woken still looks as if it waited.
"""

import threading
import time

_PAUSE_SECONDS = 0.0002


def wait_until_asleep(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while any(_is_runnable(thread) for thread in threading.enumerate() if thread is not threading.current_thread()):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_PAUSE_SECONDS)
    return True


def _is_runnable(thread: threading.Thread) -> bool:
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat", "rb", buffering=0) as stat:
            return stat.read(128).rpartition(b") ")[2][:1] in (b"R", b"D")
    except OSError:  # it has ended
        return False
