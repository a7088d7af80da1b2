"""Looking at processes never fails because they end."""

import os
import subprocess
import threading

from testbed import procfs


def test_a_process_is_seen_until_it_has_ended():
    with open(os.memfd_create("seen"), "wb", buffering=0) as memory:
        memory.write(bytes(1 << 20))
        with subprocess.Popen(["cat", "-u"], stdin=subprocess.PIPE, stdout=memory) as child:
            while child.pid not in procfs.running("cat -u", os.getpid()):
                assert child.poll() is None
            assert not procfs.is_gone(child.pid)
            assert procfs.memfd_bytes([child.pid, os.getpid()], "seen") == 1 << 20
            child.kill()
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            assert procfs.is_gone(child.pid)


def test_a_process_may_end_in_the_middle_of_a_look():
    for _ in range(300):
        child = subprocess.Popen(["true"])
        (waiting := threading.Thread(target=child.wait)).start()
        while waiting.is_alive():
            procfs.is_gone(child.pid)
            procfs.open_files(child.pid)
        assert (procfs.is_gone(child.pid), procfs.open_files(child.pid)) == (True, {})
