"""`make demo`: starts the three services, and asks SmolVLM about one picture twice."""

import argparse
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from PIL import Image, ImageDraw

MMSTITCH = Path(sys.executable).with_name("mmstitch")
QUESTIONS = ("Describe this picture in one sentence.", "What colour is the house?")


def draw_picture(path: Path) -> None:
    picture = Image.new("RGB", (960, 480), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 380, 960, 480), "forestgreen")
    draw.ellipse((760, 40, 880, 160), "gold")
    draw.rectangle((180, 220, 440, 400), "red")
    draw.polygon([(150, 220), (310, 90), (470, 220)], "saddlebrown")
    draw.rectangle((220, 300, 275, 400), "black")
    draw.rectangle((330, 260, 400, 320), "white")
    picture.save(path)


def free_port() -> int:
    """The first of four free ports in a row, from 8000 on."""
    for first in range(8000, 9000, 10):
        try:
            for port in range(first, first + 4):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    sys.exit("no free ports between 8000 and 9000")


def wait_until_ready(up: subprocess.Popen[bytes], port: int) -> None:
    while up.poll() is None:
        time.sleep(0.5)
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as http:
            http.request("GET", "/readyz")
            if http.getresponse().status == 200:
                time.sleep(0.5)  # so that `up` prints its banner before the first question
                return
    sys.exit(up.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    model, port = parser.parse_args().model, free_port()

    print(f"$ mmstitch up --model {model} --port {port}", flush=True)
    command = [MMSTITCH, "up", "--model", model, "--port", str(port), "--log-level", "warning"]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command) as up:
        try:
            draw_picture(Path(folder, "house.png"))
            wait_until_ready(up, port)
            for question in QUESTIONS:
                ask = ["ask", "--gateway", f"127.0.0.1:{port + 1}", "--image", "house.png"]
                ask += ["--max-tokens", "48", question]
                print(f"\n$ mmstitch {shlex.join(ask)}", flush=True)
                subprocess.run([MMSTITCH, *ask], cwd=folder, check=True)
        finally:
            up.terminate()


if __name__ == "__main__":
    main()
