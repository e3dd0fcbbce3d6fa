"""The TypeScript and Go clients in examples/, built and run against a real gateway."""

import shutil
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.certificates import issue
from tests.support.pictures import as_file, picture, png
from tests.support.processes import free_ports, run, up

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
MIB = 2**20
QUESTION = 'What is "this", é猫?'
BUILT = shutil.ignore_patterns("node_modules", "generated", "gen", "ask", "ask.js")


def build(*command, cwd, **variables):
    done = run(*command[1:], program=needs.program(command[0]), cwd=cwd, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_typescript(folder):
    build("npm", "ci", cwd=folder)
    build("npm", "run", "build", cwd=folder)
    return [needs.program("node"), folder / "ask.js"]


def build_go(folder):
    """Against Debian's sources of grpc-go, which lie beside its plugin, so with no module proxy."""
    libraries = Path(needs.program("protoc-gen-go-grpc")).resolve().parents[1] / "share/gocode"
    if not libraries.exists():
        needs.missing(f"Debian's golang-google-grpc-dev is not in {libraries}")
    build("buf", "generate", cwd=folder)
    gopath = folder.parent / "gopath"
    package = shutil.copytree(folder, gopath / "src/example.com/ask")
    variables = {"GO111MODULE": "off", "GOPATH": f"{gopath}:{libraries}", "CGO_ENABLED": 0}
    build("go", "build", cwd=package, **variables)
    return [package / "ask"]


@pytest.fixture(scope="module", params=["typescript", "go"])
def language(request):
    return request.param


@pytest.fixture(scope="module")
def command(language, tmp_path_factory):
    clone = tmp_path_factory.mktemp(language)
    shutil.copytree(ROOT / "proto", clone / "proto")
    folder = clone / "examples" / language
    shutil.copytree(ROOT / "examples" / language, folder, ignore=BUILT)
    return {"typescript": build_typescript, "go": build_go}[language](folder)


@pytest.fixture(scope="session")
def guarded(tiny, tmp_path_factory):
    """A gateway with TLS, a namespace for each language, and requests of up to 8 MiB."""
    files = issue(tmp_path_factory.mktemp("tls"), "127.0.0.1", "localhost")
    flags = ("--tls-cert", files.cert, "--tls-key", files.key, "--max-request-bytes", 8 * MIB)
    with up(tiny, *flags, MMSTITCH_API_KEYS="a:typescript,b:go") as process:
        # Node takes no IP address as a TLS server's name.
        address = process.gateway.replace("127.0.0.1", "localhost")
        yield {"MMSTITCH_GATEWAY": address, "MMSTITCH_GATEWAY_TLS_CA": files.ca}


@pytest.fixture
def ask(command, language, guarded, tmp_path):
    def call(image, **changes):
        (tmp_path / "image").write_bytes(image)
        variables = guarded | {"MMSTITCH_API_KEY": language} | changes
        return run(*command[1:], tmp_path / "image", QUESTION, program=command[0], **variables)

    return call


def test_it_uploads_an_image_once_and_prints_the_models_answer(ask, reference):
    image = png(90, 40)
    ids, text = reference.greedy(QUESTION, [image], 64)
    first, second = ask(image), ask(image)
    assert first.stderr == f"uploading {len(image)} bytes\n{len(ids)} tokens, cache: miss\n"
    assert second.stderr == f"{len(ids)} tokens, cache: memory\n"
    for done in (first, second):
        assert (done.returncode, done.stdout.splitlines()) == (0, f"{text}\n".splitlines())


def test_it_needs_neither_tls_nor_a_key(ask, stack):
    plain = {"MMSTITCH_GATEWAY_TLS_CA": "", "MMSTITCH_API_KEY": ""}
    done = ask(png(90, 40), MMSTITCH_GATEWAY=stack.gateway, **plain)
    assert done.returncode == 0, done.stderr


def test_it_gives_an_errors_reason(ask):
    for done, reason in [
        (ask(png(90, 40), MMSTITCH_API_KEY="wrong"), "UNAUTHENTICATED"),
        (ask(b"not an image"), "INVALID_IMAGE"),
    ]:
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.splitlines()[-1].startswith(f"{reason}: ")


def test_it_sends_more_than_grpcs_usual_4_mib_and_says_when_a_request_is_too_large(ask):
    large = as_file(picture(1500, 1200), "BMP")
    assert 4 * MIB < len(large) < 8 * MIB
    assert ask(large).returncode == 0
    for size, limit in [(9 * MIB, 8 * MIB), (257 * MIB, 256 * MIB)]:  # the gateway's, and its own
        done = ask(bytes(size))
        last = done.stderr.splitlines()[-1]
        assert (done.returncode, last.startswith("too large: ")) == (1, True), last
        assert str(limit) in last


def test_it_says_when_there_is_no_gateway(ask):
    done = ask(png(90, 40), MMSTITCH_GATEWAY=f"localhost:{free_ports()}")
    assert (done.returncode, "unavailable" in done.stderr.lower()) == (1, True)
