"""Forms, raw bodies and images, as real clients send them, and files as results."""

import asyncio
import base64
import io
import json
import struct
import subprocess

import aiohttp
import httpx2
import pytest
import requests
from PIL import Image

from aiodag.client import Client
from tests.service.media_graphs import all_graphs, digest, picture
from tests.service.serving import app_of, run_command, serving

MB = 1 << 20
CONTENT = b"\r\n--boundary\r\n\x00\xff" * 50
ODD_NAMES = ["../../escaped.txt", 'a "quoted"; name=x.txt', "фото 猫.jpg", "C:\\fakepath\\a.txt", "a\r\nb"]


@pytest.fixture(scope="module")
async def server():
    limits = {"max_body_bytes": MB, "max_image_pixels": 100_000}
    async with serving(app_of("create_app", all_graphs(), launcher="inline", **limits)) as served:
        yield served


@pytest.fixture
def url(server):
    return server[1]


async def answer(http, name, **options):
    async with http.post(f"/graphs/{name}", **options) as response:
        return response.status, await response.json()


def form(*parts):
    data = aiohttp.FormData(default_to_multipart=True)
    for name, value in parts:
        data.add_field(name, value, filename=None if isinstance(value, str) else "file")
    return data


def described(file, note="", count=1, extras=()):
    return {"file": digest(file), "note": note, "count": count, "extras": [digest(each) for each in extras]}


@pytest.mark.parametrize("library", [requests, httpx2])
@pytest.mark.parametrize("content", [CONTENT, b""])
async def test_a_form_from_a_library_whatever_its_file_is_called(url, library, content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ODD_NAMES:
        files = [("file", (name, content)), ("extras", (name, b"one")), ("extras", (name, b""))]
        options = {"files": files, "data": {"note": "007 é", "count": "3"}}
        response = await asyncio.to_thread(library.post, f"{url}/graphs/describe", **options)
        assert response.json() == described(content, "007 é", 3, [b"one", b""])
    assert not [*tmp_path.iterdir(), *tmp_path.parent.parent.glob("escaped.txt")]


async def test_curl(url, tmp_path):
    async def curl(name, *words):
        command = ["curl", "-sS", "--noproxy", "*", f"{url}/graphs/{name}", *words]
        return (await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True, cwd=tmp_path)).stdout

    for name, content in {"my é.bin": CONTENT, "empty": b"", "a.png": picture()}.items():
        (tmp_path / name).write_bytes(content)
    assert json.loads(await curl("describe", "-Ffile=@my é.bin", "-Fextras=@empty")) == described(CONTENT, extras=[b""])
    for words in (
        ["-Fimage=@a.png"],
        ["--data-binary", "@a.png"],
        ["-T", "a.png", "-XPOST", "-HContent-Type:image/png"],
    ):
        assert json.loads(await curl("corner", *words))["size"] == [40, 20]
    assert Image.open(io.BytesIO(await curl("flip", "-Fanything=@a.png"))).getpixel((39, 0)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("parts", "expected", "cause"),
    [
        ([("note", "a")], 422, "missing argument 'file'"),
        ([("file", b"a"), ("nte", "a")], 422, "did you mean 'note'"),
        ([("file", b"a"), ("file", b"b")], 422, "file: it takes one value, and the form has 2 parts"),
        ([("file", b"a"), ("count", "many")], 422, "count: Input should be a valid integer"),
        ([("file", b"a"), ("note", b"\xff")], 422, "note: it takes text"),
        ([("file", bytes(MB // 2)), ("extras", bytes(MB // 2))], 413, f"limit of {MB} bytes"),
    ],
)
async def test_a_wrong_form_is_refused_by_its_cause(http, parts, expected, cause):
    status, problem = await answer(http, "describe", data=form(*parts))
    assert (status, cause in problem["detail"]) == (expected, True), problem


PART = b"--b\r\ncontent-disposition: form-data; name=file\r\n\r\na\r\n"


@pytest.mark.parametrize(
    ("boundary", "body", "expected", "cause"),
    [
        ("", PART + b"--b--", 400, "needs its boundary"),
        ("; boundary=b", PART, 400, "cut short"),
        ("; boundary=c", PART + b"--b--", 400, "form"),
        ("; boundary=b", b"--b\r\nother: header\r\n\r\na\r\n--b--", 400, "part 1 of the form has no name"),
        ("; boundary=b", PART * 10_001 + b"--b--", 413, "more than 10000 parts"),
    ],
    ids=range(5),
)
async def test_a_damaged_form_is_refused_by_its_cause(http, boundary, body, expected, cause):
    status, problem = await answer(
        http, "describe", data=body, headers={"content-type": f"multipart/form-data{boundary}"}
    )
    assert (status, cause in problem["detail"]) == (expected, True), problem


async def test_a_raw_body_may_have_any_type_and_be_optional(http):
    for media_type in ("audio/wav", "application/pdf", "text/csv", "application/octet-stream"):
        assert await answer(http, "size", data=b"{abc", headers={"content-type": media_type}) == (200, 4)
    assert await answer(http, "size") == (200, None)
    assert (await answer(http, "urgency", data=b"a", headers={"content-type": "audio/wav"}))[0] == 415


async def test_a_body_with_curls_default_label_is_a_file_only_if_it_cannot_be_arguments(http):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    for file in (b"hello", b"{\x01\xff", b"\xff\xfe\x00\x01", bytes(9), b"x=1", b'\x89PNG\x1a{"prompt": 1}'):
        assert await answer(http, "size", data=file, headers=headers) == (200, len(file))
    arguments = '{"data": "aGk="}'
    for mistyped in (
        "data=aGk=",
        "'{data:aGk=}'",
        f"// a note\n{arguments}",
        arguments[:-1],
        arguments.encode("utf-16"),
    ):
        status, problem = await answer(http, "size", data=mistyped, headers=headers)
        assert (status, "If it is a file, set Content-Type" in problem["detail"]) == (400, True), problem
    assert await answer(http, "size", data=arguments, headers={"content-type": "text/json"}) == (200, 2)


async def test_broken_json_in_a_form_is_not_taken_for_text(http):
    assert await answer(http, "tag", data=form(("tags", '["a"]'), ("options", "[b] c"))) == (200, [["a"], "[b] c"])
    assert await answer(http, "tag", data=form(("tags", "[draft] a"))) == (200, [["[draft] a"], None])
    labelled = form(("tags", "a"))
    labelled.add_field("options", "{b: 1}", content_type="application/json")
    for data in (
        form(("tags", '["a",]')),
        form(("tags", b"['a']")),
        form(("tags", "a"), ("options", '{"b"}')),
        labelled,
    ):
        status, problem = await answer(http, "tag", data=data)
        assert (status, "JSON" in problem["detail"]) == (400, True), problem


async def test_an_image_counts_in_the_budget_before_it_is_decoded():
    app = app_of("create_app", {"corner": all_graphs()["corner"]}, launcher="inline", max_queued_bytes=MB)
    async with serving(app) as (http, _):
        status, problem = await answer(http, "corner", data=picture(size=(1000, 1000))[:200])  # Decoding it would fail.
        assert (status, "takes 4000000 bytes" in problem["detail"]) == (413, True), problem
        for _ in range(3):
            assert (await answer(http, "corner", data=picture(size=(500, 500))))[0] == 200


async def test_a_photo_with_a_malformed_tag_arrives_upright(http):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 8) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # A resolution as text.
    photo = picture("JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4))
    assert await answer(http, "corner", data=photo) == (200, {"size": [20, 40], "is_red": False})


async def test_a_phones_photo_arrives_upright_by_every_way(http, url):
    exif = Image.Exif()
    exif[0x0112] = 8  # Turned to the left, its red half is at the bottom.
    photo, upright = picture("JPEG", exif=exif), {"size": [20, 40], "is_red": False}
    for options in (
        {"data": photo},
        {"data": form(("image", photo))},
        {"json": {"image": base64.b64encode(photo).decode()}},
    ):
        assert await answer(http, "corner", **options) == (200, upright)
    async with Client(url) as client:
        for image in (photo, Image.open(io.BytesIO(photo))):
            assert await client.execute("corner", image=image) == upright
    for kind in ("WEBP", "GIF", "BMP", "TIFF"):
        assert await answer(http, "corner", data=picture(kind)) == (200, {"size": [40, 20], "is_red": True})


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
async def test_pixels_are_counted_before_they_are_decoded_and_over_the_whole_request(http):
    def blank(*size):
        Image.new("1", size).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    assert await answer(http, "sizes", data=form(("images", blank(1000, 100)))) == (200, [[1000, 100]])
    for images in ([blank(1000, 101)], [blank(1000, 60)] * 2, [blank(10_000, 10_000)], [blank(14_000, 14_000)]):
        status, problem = await answer(http, "sizes", data=form(*(("images", each) for each in images)))
        assert (status, "limit of 100000 pixels" in problem["detail"]) == (413, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "the file is empty"), (b"%!PS-Adobe-3.0\n", "not an image in one of"), (picture()[:60], "damaged")],
)
async def test_what_is_no_image_is_refused(http, content, cause):
    status, problem = await answer(http, "corner", data=form(("image", content)))
    assert (status, cause in problem["detail"]) == (422, True), problem


@pytest.mark.parametrize("name", ["same", "halves"])
@pytest.mark.parametrize(
    ("accept", "is_file"),
    [
        ("audio/wav", True),
        ("application/pdf", True),
        ("image/svg+xml", False),
        ("text/html", False),
        ("image/*", False),
        ("*/*, image/png;q=0.1", False),
        ("text/html,image/webp,*/*;q=0.8", False),
        ("image/png, image/jpeg", False),
    ],
)
async def test_bytes_are_sent_under_one_harmless_type(http, name, accept, is_file):
    async with http.post(f"/graphs/{name}", data=b"<script>", headers={"accept": accept}) as response:
        assert (await response.read() == b"<script>") == is_file
        assert (response.content_type == accept) == is_file
        assert not is_file or response.headers["x-content-type-options"] == "nosniff"


async def test_an_image_result_is_a_png(http, url):
    async with http.post("/graphs/flip", data=picture("JPEG")) as response:
        assert response.content_type == "image/png"
        png = await response.read()
    assert Image.open(io.BytesIO(png)).format == "PNG"
    assert await answer(http, "flip", data=picture("JPEG"), headers={"accept": "application/json"}) == (
        200,
        base64.b64encode(png).decode(),
    )
    assert (await answer(http, "flip", data=picture(), headers={"accept": "image/jpeg"}))[0] == 406
    async with http.post("/graphs/flip", data=picture(), headers={"accept": "image/webp,*/*"}) as response:
        assert response.content_type == "image/png"
    async with Client(url) as client:
        assert await client.execute("flip", picture("JPEG")) == png


async def test_the_command_sends_and_saves_files(url, tmp_path):
    async def call(*words, **options):
        return await asyncio.to_thread(run_command, "call", f"--url={url}", *words, cwd=tmp_path, **options)

    (tmp_path / "a b.png").write_bytes(picture())
    sent, saved, live, absent, unmarked = await asyncio.gather(
        call("describe", "file=@a b.png", "note=@me", "extras=@a b.png", "extras=@a b.png"),
        call("flip", "@a b.png", "--output=flipped.png"),
        call("measure", "audio=@-", "audio=@a b.png", input="x" * 100_000),
        call("corner", "image=@absent.png"),
        call("corner", "image=a b.png"),
    )
    assert json.loads(sent.stdout) == described(picture(), "@me", extras=[picture()] * 2)
    assert (saved.stdout, Image.open(io.BytesIO((tmp_path / "flipped.png").read_bytes())).size) == ("", (40, 20))
    assert live.stdout == f"{100_000 + len(picture())}\n"
    assert "write @a b.png" in unmarked.stderr
    assert (absent.returncode != 0, "cannot read absent.png" in absent.stderr) == (True, True)
