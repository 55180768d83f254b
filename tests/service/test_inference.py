"""The Open Inference Protocol, through the real tritonclient."""

import asyncio
import gzip
import json

import numpy
import pydantic
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import aiodag
import aiodag_server
from tests.service.graphs import Worker, all_graphs
from tests.service.serving import serving


@aiodag.actor
class Model(Worker):
    def mixed(self, x: torch.Tensor, names: list[str], scale: float = 1.0):
        return {"y": x * scale, "names": [name.upper() for name in names], "count": len(names), "extra": [{"a": 1}]}

    def words(self, prompt: str, max_tokens: int = 9):
        for word in prompt.split()[:max_tokens]:
            if word == "fail":
                raise RuntimeError("secret")
            yield word + "\n"


class Account(pydantic.BaseModel):
    name: str = pydantic.Field(serialization_alias="userName")
    password: str = pydantic.Field(exclude=True)


RESULTS = {
    "masked": (numpy.ma.masked_equal([1, 2], 2), "BYTES", [1], ["[1,null]"]),
    "masked row": ([numpy.ma.masked_equal([1, 2], 2)], "BYTES", [1], ["[1,null]"]),
    "nothing masked": (numpy.ma.masked_equal([1, 2], 3), "INT64", [2], [1, 2]),
    "no common integer": ([2**63, -1], "BYTES", [2], [str(2**63), "-1"]),
    "unsigned": ([2**63, 1], "UINT64", [2], [2**63, 1]),
    "beyond a float": ([2**53 + 1, 0.5], "BYTES", [2], [str(2**53 + 1), "0.5"]),
    "rows beyond a float": ([numpy.array([2**53 + 1]), numpy.ones(1)], "BYTES", [2], [f"[{2**53 + 1}]", "[1.0]"]),
    "mixed rows": ([numpy.array([1]), [0.5]], "FP64", [2, 1], [1, 0.5]),
    "ragged": ([[1], [2, 3]], "BYTES", [2], ["[1]", "[2,3]"]),
    "texts": (numpy.array([["a"], ["é"]]), "BYTES", [2, 1], ["a", "é"]),
    "sparse": (torch.eye(2).to_sparse(), "FP32", [2, 2], [1, 0, 0, 1]),
    "not a number": ([float("nan")], "FP64", [1], [None]),
}


@aiodag.flow
async def result(name: str):
    return {"infinite": [-numpy.inf], "account": Account(name="ann", password="secret")}.get(name) or RESULTS[name][0]


@aiodag.flow
async def replay(prompt: str, items: list):
    for item in items:
        yield item
    while prompt == "for ever":
        yield {"text_output": "a" * 10_000}


@aiodag.flow
async def table(rows: list[list[str]]):
    return rows


@pytest.fixture(scope="module")
async def server():
    model = Model.bind()
    with aiodag.InputNode() as inp:
        mixed = model.mixed.bind(inp.x, inp.names, inp.scale)
    with aiodag.InputNode() as inp:
        words = model.words.bind(inp.prompt, inp.max_tokens)
    graphs = all_graphs() | {"mixed": mixed, "words": words, "result": result, "replay": replay, "table": table}
    limits = {"max_body_bytes": 1 << 20, "max_queued_bytes": 4 << 20}
    async with serving(aiodag_server.create_app(graphs, launcher="local", **limits)) as served:
        yield served


@pytest.fixture
def ask(server):
    """Calls a method of the blocking client, on a thread."""

    def call(name, *args, **kwargs):
        with triton.InferenceServerClient(server[1].removeprefix("http://")) as client:
            try:
                return getattr(client, name)(*args, **kwargs)
            finally:
                client.close()

    return lambda *args, **kwargs: asyncio.to_thread(call, *args, **kwargs)


def tensor(name, array, binary=True, datatype=None):
    given = triton.InferInput(name, list(array.shape), datatype or np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


async def test_health_and_metadata(ask):
    assert [await ask("is_server_live"), await ask("is_server_ready"), await ask("is_model_ready", "mixed", "1")] == [
        True
    ] * 3
    assert [await ask("is_model_ready", "absent"), await ask("is_model_ready", "mixed", "2")] == [False] * 2
    assert "binary_tensor_data" in (await ask("get_server_metadata"))["extensions"]
    metadata = await ask("get_model_metadata", "repeat")
    assert [tuple(each.values()) for each in metadata["inputs"] + metadata["outputs"]] == [
        ("text", "BYTES", [1]),
        ("times", "INT64", [1]),
        ("output", "BYTES", [1]),
    ]


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
async def test_every_datatype_goes_both_ways(ask, binary):
    dtypes = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
    arrays = [numpy.arange(6).reshape(2, 3).astype(each) for each in dtypes]
    arrays += [numpy.array([[b"a"], ["é".encode()]], object), numpy.zeros((0, 2), "f4"), numpy.zeros((3, 0), object)]
    for array in arrays:
        outputs = [triton.InferRequestedOutput("output", binary_data=binary)]
        result = await ask("infer", "echo", [tensor("any", array, binary)], outputs=outputs, request_id="r1")
        expected = array if binary or array.dtype != object or not array.size else numpy.array([["a"], ["é"]], object)
        numpy.testing.assert_array_equal(result.as_numpy("output"), expected, strict=True)
        assert result.get_response()["id"] == "r1"


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
async def test_inputs_are_keywords_and_a_dicts_keys_are_outputs(ask, compression):
    inputs = [
        tensor("names", numpy.array(["a", "é"], object)),
        tensor("scale", numpy.array([2.0]), binary=False),
        tensor("x", numpy.ones((2, 2), "f4")),
    ]
    result = await ask("infer", "mixed", inputs, request_compression_algorithm=compression)
    assert {name: result.as_numpy(name).tolist() for name in ("y", "names", "count", "extra")} == {
        "y": [[2, 2], [2, 2]],
        "names": [b"A", "É".encode()],
        "count": [2],
        "extra": [b'{"a":1}'],
    }


async def test_bfloat16_objects_bytes_and_streams(ask, server):
    header = {
        "inputs": [
            {"name": "x", "shape": [2], "datatype": "BF16", "parameters": {"binary_data_size": 4}},
            {"name": "names", "shape": [0], "datatype": "BYTES", "data": []},
        ],
        "outputs": [{"name": "y", "parameters": {"binary_data": True}}],
    }
    raw, head = torch.tensor([1.5, -3]).bfloat16().view(torch.uint8).numpy().tobytes(), json.dumps(header).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    async with server[0].post("/v2/models/mixed/infer", data=head + raw, headers=headers) as response:
        body = await response.read()
    assert (json.loads(body[:-4])["outputs"][0]["datatype"], body[-4:]) == ("BF16", raw)
    summary = await ask("infer", "summarize", [tensor("document", numpy.array(['{"title": "t"}'], object))])
    assert (summary.as_numpy("title").tolist(), summary.as_numpy("size").tolist()) == ([b"t"], [0])
    pieces = await ask("infer", "cut", [tensor("data", numpy.array([b"\xff\x00\x01"], object))])
    assert pieces.as_numpy("output").tolist() == [b"\xff\x00", b"\x01"]
    nothing = await ask("infer", "cut", [tensor("data", numpy.array([b""], object))])
    assert (nothing.get_output("output")["datatype"], nothing.get_output("output")["shape"]) == ("BYTES", [0])


async def test_the_client_gets_errors_and_its_deadline(ask, journal):
    for name, inputs, options, message in [
        ("absent", [], {}, "no graph named 'absent'"),
        ("repeat", [], {}, "text: it is required"),
        ("repeat", [tensor("text", numpy.array(["a", "b"], object))], {}, r"text: it is one value.*\[2\]"),
        ("repeat", [tensor("text", numpy.ones(1))], {}, "text: Input should be a valid string"),
        ("repeat", [tensor("txet", numpy.ones(1))], {}, "txet: it is not an input; these are: text, times"),
        ("echo", [tensor("a", numpy.ones(1))], {"outputs": [triton.InferRequestedOutput("z")]}, "none named 'z'"),
        ("wait", [tensor("a", numpy.array([str(journal.path)], object))], {"timeout": 50_000}, "within 0.05 s"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            await ask("infer", name, inputs, **options)


@pytest.mark.parametrize(
    ("given", "binary", "message"),
    [
        ({"shape": [3], "data": [[1], [2]]}, b"", "a: 2 elements do not fill the shape [3]"),
        ({"shape": [2, 2], "data": [[1, 2, 3], [4]]}, b"", "a: its rows differ"),
        ({"datatype": "FP16", "data": [1e300]}, b"", "a: overflow"),
        ({"datatype": "FP16", "data": [70_000]}, b"", "a: overflow"),
        ({"datatype": "FP32", "data": [1e39]}, b"", "a: overflow"),
        ({"datatype": "BF16", "data": [-3.4e38]}, b"", "a: a number is too large for BF16"),
        ({"datatype": "UINT8", "data": [-1]}, b"", "a: Python integer -1 out of bounds"),
        ({"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}, b"", "nested as [2, 3], but its shape is [3, 2]"),
        ({"data": [1], "parameters": {"binary_data_size": 1}}, b"2", "both data and"),
        ({"data": [1.5]}, b"", "a: INT8 data cannot hold a float"),
        ({"data": [300]}, b"", "a: Python integer 300 out of bounds"),
        ({"datatype": "FLOAT", "data": [1]}, b"", "'FLOAT' is not a datatype"),
        ({"shape": [-1], "data": [1]}, b"", "inputs[0].shape[0]"),
        ({"shape": [2**40, 0], "data": []}, b"", "too large"),
        ({}, b"", "neither data nor"),
        ({"parameters": {"binary_data_size": 9}}, b"1", "within the 1 bytes"),
        ({"parameters": {"binary_data_size": 1}}, b"12", "belong to none"),
        ({"datatype": "BYTES", "parameters": {"binary_data_size": 5}}, b"\x09\0\0\0a", "runs past the end"),
        ({"parameters": {"shared_memory_region": "r"}}, b"", "shared_memory_region: it is not supported"),
    ],
)
async def test_a_bad_tensor_is_named(server, given, binary, message):
    head = json.dumps({"inputs": [{"name": "a", "shape": [1], "datatype": "INT8"} | given]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    async with server[0].post("/v2/models/echo/infer", data=head + binary, headers=headers) as response:
        assert (response.status, list(body := await response.json())) == (400, ["error"])
    assert message in body["error"]


async def test_a_body_is_capped_once_inflated(server):
    bomb = gzip.compress(bytes(100 << 20))
    async with server[0].post("/v2/models/echo/infer", data=bomb, headers={"content-encoding": "gzip"}) as response:
        assert (response.status, "once inflated" in (await response.json())["error"]) == (413, True)


async def test_generate_and_generate_stream(server):
    async def post(route, **body):
        async with server[0].post(f"/v2/models/words/{route}", json=body) as response:
            return response.status, [
                json.loads(each.removeprefix("data: ")) for each in (await response.text()).split("\n\n") if each
            ]

    head = {"model_name": "words", "model_version": "1", "id": "7"}
    whole = await post("generate", text_input="a b c", id="7", parameters={"max_tokens": 2, "stream": False})
    assert whole == (200, [head | {"text_output": "a\nb\n"}])
    assert await post("generate_stream", text_input="a b", id="7") == (
        200,
        [head | {"text_output": f"{w}\n"} for w in "ab"],
    )
    status, (first, error) = await post("generate_stream", text_input="a fail")
    assert (status, first["text_output"], list(error)) == (200, "a\n", ["error"])
    assert (await post("generate_stream", text_input="fail"))[0] == 500
    assert await post("generate", max_tokens=1) == (400, [{"error": "text_input: it is required"}])
    assert "unknown argument 'colour'" in (await post("generate", text_input="a", colour=1))[1][0]["error"]


@pytest.fixture
def post(server):
    async def post(path, **body):
        async with server[0].post(f"/v2/models/{path}", json=body) as response:
            return response.status, await response.json()

    return post


def text(name, value):
    return {"name": name, "shape": [1], "datatype": "BYTES", "data": [value]}


@pytest.mark.parametrize("name", RESULTS)
async def test_a_result_keeps_its_values_even_if_no_datatype_holds_them(post, name):
    (output,) = (await post("result/infer", inputs=[text("name", name)]))[1]["outputs"]
    assert (output["datatype"], output["shape"], output["data"]) == RESULTS[name][1:]


async def test_an_infinity_is_given_only_in_binary(post, ask):
    status, reply = await post("result/infer", inputs=[text("name", "infinite")])
    assert (status, "JSON cannot hold its infinite values" in reply["error"]) == (400, True)
    reply = await ask("infer", "result", [tensor("name", numpy.array(["infinite"], object))])
    assert reply.as_numpy("output").tolist() == [-numpy.inf]


async def test_a_model_gives_the_fields_that_it_serializes(post):
    assert (await post("result/infer", inputs=[text("name", "account")]))[1]["outputs"] == [text("userName", "ann")]


async def test_a_parameter_reaches_the_input_of_its_name_and_none_is_given_twice(post):
    _, reply = await post("repeat/infer", inputs=[text("text", "ab")], parameters={"times": 3, "other": 1})
    assert reply["outputs"] == [text("output", "ababab")]
    for path, body in [
        ("repeat/infer", {"inputs": [text("text", "a")], "parameters": {"text": "b"}}),
        ("words/generate", {"text_input": "a", "prompt": "b"}),
        ("words/generate", {"text_input": "a", "max_tokens": 1, "parameters": {"max_tokens": 2}}),
    ]:
        status, reply = await post(path, **body)
        assert (status, "it is given twice" in reply["error"]) == (400, True)


async def test_generate_joins_the_lists_in_a_streams_items(post):
    items = [{"text_output": "a", "scores": [1]}, {"text_output": None, "scores": [2]}, "b"]
    _, reply = await post("replay/generate", text_input="", items=items)
    assert (reply["text_output"], reply["scores"]) == ("ab", [1, 2])


async def test_a_stream_with_no_end_cannot_fill_the_memory(post):
    for status, reply in [
        await post("replay/generate", text_input="for ever", items=[]),
        await post("replay/infer", inputs=[text("prompt", "for ever")], parameters={"items": []}),
    ]:
        assert (status, f"the limit of {4 << 20} bytes" in reply["error"]) == (429, True)


@pytest.mark.parametrize("shape", [(2, 20_000), (20_000, 2)])
@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
async def test_a_tensor_that_is_converted_in_steps_stays_whole(ask, shape, binary):
    array = numpy.arange(40_000).astype(str).astype(object).reshape(shape)
    outputs = [triton.InferRequestedOutput("output", binary_data=binary)]
    reply = await ask("infer", "table", [tensor("rows", array, binary)], outputs=outputs)
    assert reply.as_numpy("output").astype(str).tolist() == array.tolist()


async def test_a_tensor_cannot_become_any_number_of_objects(post):
    status, reply = await post("echo/infer", inputs=[text("a", "") | {"shape": [2**23]}])
    assert (status, reply["error"]) == (413, f"a: it would become {2**23} Python objects, and the limit is {2**22}")
