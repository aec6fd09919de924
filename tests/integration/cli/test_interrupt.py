import signal
import subprocess
import sys
import time
from subprocess import PIPE

# The key derivation is one native call of many minutes, like a large convolution.
BLOCKED_COMMAND = """
import hashlib, signal, sys
from nnunet_meta import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.build_parser = lambda: (print(flush=True), hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1))
cli.main()
"""


def test_interrupt_ends_command_during_native_call():
    with subprocess.Popen([sys.executable, "-c", BLOCKED_COMMAND], stdout=PIPE, stderr=PIPE, text=True) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(5) == 130
            assert process.stderr.read().strip() == "Stopped. The same command resumes."
        finally:
            process.kill()
