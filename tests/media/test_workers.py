"""Files are read in worker processes, which die alone and are replaced."""

import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from mmstitch.errors import InvalidImageError, UnavailableError
from mmstitch.media.image.decode import upright
from mmstitch.media.workers import jobs, link, pool, worker
from tests.support import harmful
from tests.support.pictures import as_file, opened, picture, png
from tests.support.processes import Process, wait_until

IMAGE = png(30, 20)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def decoded(file):
    header = jobs.read_header(file, 2)
    with jobs.decode(file, header, 5) as buffer:
        return upright(buffer, header)[..., :3].copy()


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "mmstitch.media.workers.child" in child.cmdline()]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_worker_gives_pillows_pixels(format):
    file = as_file(picture(90, 40), format)
    np.testing.assert_array_equal(decoded(file), opened(file).convert("RGB"))


def test_a_picture_of_many_bands_is_blended_as_a_whole_one_is():
    image = picture(1500, 1500).convert("RGBA")
    image.putalpha(picture(1500, 1500, seed=1).convert("L"))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    np.testing.assert_array_equal(decoded(as_file(image)), expected.convert("RGB"))


@on_linux
def test_a_picture_past_the_reused_buffer_takes_no_dev_shm_and_its_memory_is_given_back():
    file = as_file(Image.new("RGB", (7000, 6000), "red"), "JPEG")
    header = jobs.read_header(file, 2)
    with jobs.decode(file, header, 5) as buffer:
        assert tuple(upright(buffer, header)[-1, -1, :3]) == opened(file).getpixel((6999, 5999))
        assert "/dev/shm" not in Path("/proc/self/maps").read_text().replace("/dev/shm/sem.", "")
    with pool.borrow() as idle:
        assert Path(f"/proc/self/fd/{idle.buffer.descriptor}").stat().st_size < 7000 * 6000 * 4


def test_the_header_of_the_largest_webp_is_within_the_limit_on_memory():
    small = as_file(Image.new("RGB", (1, 1)), "WEBP", lossless=True)
    sides = (16382 | 16382 << 14).to_bytes(4, "little")  # each is stored less one
    assert jobs.read_header(small[:21] + sides + small[25:], 2).size == (16383, 16383)


def test_a_file_that_crashes_one_worker_is_read_by_the_next(crashes):
    np.testing.assert_array_equal(decoded(IMAGE + harmful.ONCE), opened(IMAGE))
    assert crashes() == 1


@pytest.mark.parametrize("marker", [harmful.IN_HEADER, harmful.IN_DECODE])
def test_a_file_that_crashes_two_workers_is_a_client_error(crashes, marker):
    with pytest.raises(InvalidImageError, match="crashed two worker processes"):
        decoded(IMAGE + marker)
    assert crashes() == 2
    np.testing.assert_array_equal(decoded(IMAGE), opened(IMAGE))


@pytest.fixture
def short_watch(monkeypatch):
    monkeypatch.setattr(link, "_WATCH_SECONDS", 1)
    pool.close_idle()
    yield
    pool.close_idle()


def test_a_worker_that_is_starved_of_cpu_time_is_waited_for(crashes, short_watch):
    assert jobs.read_header(IMAGE + harmful.STARVE, cpu_seconds=0.6).size == (30, 20)


def test_a_file_on_which_two_workers_deadlock_is_a_client_error(crashes, short_watch):
    with pytest.raises(InvalidImageError, match="crashed two worker processes"):
        jobs.read_header(IMAGE + harmful.DEADLOCK, cpu_seconds=0.2)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("padding", [0, 2**22], ids=["small", "more than the socket holds"])
def test_workers_that_died_or_stopped_while_idle_are_not_held_against_a_file(
    ending, padding, short_watch
):
    pool.prestart(2)
    for child in wait_until(lambda: len(found := workers_of()) == 2 and found, "the workers"):
        child.send_signal(ending)
    np.testing.assert_array_equal(decoded(IMAGE + bytes(padding)), opened(IMAGE))


def test_workers_that_cannot_start_are_the_services_fault_and_not_the_files(monkeypatch):
    pool.close_idle()
    monkeypatch.setattr(worker, "_PROGRAM", "no_such_module")
    with pytest.raises(UnavailableError, match="no media worker starts"):
        decoded(IMAGE)


def test_a_worker_ends_with_its_service():
    code = "from mmstitch.media.workers import pool; pool.prestart(1); import time; time.sleep(999)"
    with Process("-c", code, program=sys.executable) as service:
        (child,) = wait_until(lambda: workers_of(service.pid), "the worker")
        service.popen.kill()
        wait_until(lambda: not child.is_running() or child.status() == "zombie", "its end")
