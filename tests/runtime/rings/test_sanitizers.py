"""The ring's C, under AddressSanitizer and ThreadSanitizer.

ThreadSanitizer judges by C's memory model and not by this processor's. So what it accepts is right on Arm too.
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import PATIENCE, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")]

SOURCE = ROOT / "aiodag/transport/_ring.c"
ADDRESS = "address,undefined"
BINDING = """
import random
import _ring

rng, refused = random.Random(0), 0
for _ in range(5000):
    memory = bytearray(_ring.HEADER_BYTES + 64)
    writer, reader = _ring.Ring(memory), _ring.Ring(memory)
    try:
        for _ in range(10):
            data = rng.randbytes(rng.randrange(100))
            count = writer.write(data)
            if rng.random() < 0.2:
                memory[rng.choice([0, 1, 4, 8, 9, 128, 129, 132])] ^= rng.randrange(1, 256)
            _ring.announce_sleep([reader]), _ring.announce_waking([reader]), _ring.next_readable([reader], 1)
            assert reader.read() == data[:count]
    except ValueError:
        refused += 1
assert refused > 1000
print("passed")
"""


def gcc(sanitizers, *arguments):
    flags = ["-O1", "-g", "-Wall", "-Werror", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", *flags, *map(str, arguments)], check=True)


def run(*command, **variables):
    # Older sanitizers cannot cope with the widest randomization of addresses.
    fixed = ["setarch", platform.machine(), "-R"]
    fixed = fixed if subprocess.run([*fixed, "true"], capture_output=True).returncode == 0 else []
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    environment = os.environ | options | variables
    done = subprocess.run([*fixed, *command], env=environment, capture_output=True, text=True, timeout=PATIENCE * 3)
    return done.stdout + done.stderr


def stress(folder, sanitizers, source, pieces):
    program = Path(__file__).with_name("stress.c")
    gcc(sanitizers, "-Wno-unused-function", f'-DRING_SOURCE="{source}"', program, "-o", folder / "stress")
    return run(folder / "stress", str(pieces))


@pytest.mark.parametrize("sanitizers", [ADDRESS, "thread"])
def test_two_threads_and_random_headers_upset_no_sanitizer(tmp_path, sanitizers):
    assert stress(tmp_path, sanitizers, SOURCE, 200_000) == "passed\n"


BUGS = {
    "the writer's store orders nothing": (
        "thread",
        "atomic_store(&end->header->written, sealed(end->position += count))",
        "atomic_store_explicit(&end->header->written, sealed(end->position += count), memory_order_relaxed)",
        "data race",
    ),
    "the reader's store orders nothing": (
        "thread",
        "atomic_store(&end->header->consumed, sealed(end->position += count))",
        "atomic_store_explicit(&end->header->consumed, sealed(end->position += count), memory_order_relaxed)",
        "data race",
    ),
    "a counter is trusted": (ADDRESS, " && bytes <= end->capacity", "", "AddressSanitizer"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_sanitizers_find_a_planted_bug(tmp_path, bug):
    sanitizers, right, wrong, symptom = BUGS[bug]
    assert SOURCE.read_text().count(right) == 1
    (tmp_path / "ring.c").write_text(SOURCE.read_text().replace(right, wrong))
    assert symptom in stress(tmp_path, sanitizers, tmp_path / "ring.c", 20_000)


def test_the_python_binding_stays_in_bounds_and_gives_no_wrong_byte_with_a_damaged_header(tmp_path):
    gcc(ADDRESS, "-shared", "-fPIC", "-I", sysconfig.get_path("include"), SOURCE, "-o", tmp_path / "_ring.so")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "PYTHONPATH": str(tmp_path)}
    assert run(sys.executable, "-S", "-c", BINDING, **variables) == "passed\n"
