import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.data.media import noise
from tigon.data.media import downloads
from tigon.data.media.files import IMAGES
from tigon.errors import TigonError

CONTENT = bytes(range(100))


@pytest.fixture
def folder(tmp_path):
    for name in ("cats/a b.png", "a b.png", "dogs/c.png", "odd\\name.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("item", "found"),
    [
        (r"cats\a b.png", "cats/a b.png"),
        (r".\cats\\a b.png", "cats/a b.png"),
        (r"D:\data\cats\a b.png", "cats/a b.png"),
        ("d:/data/cats/a b.png", "cats/a b.png"),
        (r"\\server\share\cats\a b.png", "cats/a b.png"),
        ("file:///D:/data/cats/a%20b.png", "cats/a b.png"),
        (r"C:\Users\me\Pictures\a b.png", "a b.png"),
        (r"odd\name.png", r"odd\name.png"),
        ("~/cats/a b.png", "cats/a b.png"),
    ],
)
def test_a_path_is_found_as_its_author_meant_it(folder, monkeypatch, item, found):
    monkeypatch.setenv("HOME", str(folder))
    assert IMAGES.find(item, [folder / "elsewhere", folder], False) == folder / found


@pytest.mark.parametrize("item", [r"D:\data\dogs\a b.png", r"birds\a b.png", "D:\\"])
def test_a_missing_windows_path_does_not_find_another_file_of_that_name(folder, item):
    with pytest.raises(TigonError, match="set media_dir"):
        IMAGES.find(item, [folder], False)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_base64_needs_no_header(tmp_path, name):
    noise(40, 40).save(path := tmp_path / name)
    assert IMAGES.find(base64.b64encode(path.read_bytes()).decode(), [], False) == path.read_bytes()


@pytest.fixture
def server(monkeypatch):
    """Gives a URL on the loopback interface, the answers to queue, and the paths that were asked for."""
    answers, asked = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            answer = answers.pop(0) if answers else 200
            self.send_response(200 if answer == "cut" else answer)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.send_header("Location", "/moved.png")
            self.end_headers()
            self.wfile.write(CONTENT[:50] if answer == "cut" else CONTENT)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", (0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", answers, asked
        http.shutdown()


def test_a_url_is_fetched_only_when_allowed(server):
    url, _, asked = server
    with pytest.raises(TigonError, match=r"is a URL.*allow_urls"):
        IMAGES.find(f"{url}/a.png", [], False)
    with pytest.raises(TigonError, match="Only http and https"):
        IMAGES.find(f"{url}/a.png".replace("http", "ftp"), [], True)
    assert not asked
    assert IMAGES.find(f"{url}/猫 1.png", [], True) == CONTENT
    assert asked == ["/%E7%8C%AB%201.png"]


@pytest.mark.parametrize("first_answers", [[503, 429], ["cut"], [302]])
def test_a_download_outlasts_a_passing_failure_or_a_redirect(server, first_answers):
    url, answers, _ = server
    answers += first_answers
    assert IMAGES.find(f"{url}/a.png", [], True) == CONTENT


@pytest.mark.parametrize(("answer", "tries", "cause"), [(404, 1, "404"), (503, 3, "503"), ("cut", 3, "body")])
def test_a_failed_download_is_named_without_its_secrets(server, answer, tries, cause):
    url, answers, asked = server
    answers += [answer] * 3
    signed = url.replace("//", "//me:hush@") + "/a.png?signature=hush"
    for allowed, words in ((False, "is a URL"), (True, cause)):
        with pytest.raises(TigonError, match=rf"a\.png.*{words}") as raised:
            IMAGES.find(signed, [], allowed)
        assert "hush" not in str(raised.value)
    assert len(asked) == tries


@pytest.mark.parametrize(("limit", "value"), [("MAX_DOWNLOAD_BYTES", 50), ("MAX_DOWNLOAD_SECONDS", -1)])
def test_a_download_stops_at_its_limits(server, monkeypatch, limit, value):
    monkeypatch.setattr(downloads, limit, value)
    with pytest.raises(TigonError, match="download limit"):
        IMAGES.find(f"{server[0]}/a.png", [], True)
