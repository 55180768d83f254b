"""Schemas and tool calls, with a tiny random model. Only the grammar can make its answers valid."""

import itertools
import json
import shutil

import jsonschema
import pytest
from transformers import AutoTokenizer

import aiodag
from aiodag_server.models import LanguageModel
from aiodag_server.models.language.forms import Forms
from aiodag_server.models.language.prompts import Prompts
from aiodag_server.models.language.text import TextStream
from aiodag_server.models.language.tools import read_tools
from tests.service.tiny import END, WORDS, one_thread, tiny_model  # noqa: F401

VOCABULARY = len(WORDS) + 8
SCHEMA = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 1, "maximum": 99}, "unit": {"$ref": "#/$defs/unit"}},
    "required": ["size", "unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["km", 'é"\\']}},
}
TOOLS = [
    {"type": "function", "function": {"name": "walk", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "walk_home"}},
]
QUESTION = [{"role": "user", "content": "Go"}]


def template(calls):
    """The tools come first, and then each message with its calls."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|endoftext|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def each_call(text):
    text = text.replace("NAME", "{{ c.function.name }}").replace("ARGS", "{{ c.function.arguments | tojson }}")
    return "{% for c in m.tool_calls %}" + text + "{% endfor %}"


TEMPLATES = {
    "tags": template(each_call('{{ "\n" }}<call>\n{"name": "NAME", "arguments": ARGS}\n</call>')),
    "spelled tags": template(each_call('<use>{"name": "NAME", "arguments": ARGS}</use>')),
    "bare": template(each_call('{"name": "NAME", "parameters": ARGS}')),
    "list": template("[CALLS][" + each_call('{"name": "NAME", "arguments": ARGS}{{ ", " if not loop.last }}') + "]"),
    "ids": template("[CALLS] [" + each_call('{"name": "NAME", "arguments": ARGS, "id": "{{ c.id }}"}') + "]"),
    "tokens": template(each_call("[CALLS]NAME[WITH]ARGS")),
    "xml": template(each_call("<function=NAME>{{ c.function.arguments.values() | join }}</function>")),
    "no tools": "{% for m in messages %}{{ m.role + ':' + m.content }}\n{% endfor %}",
}
OWN_FORMATS = list(TEMPLATES)[:6]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    tiny_model(base := tmp_path_factory.mktemp("base"), num_hidden_layers=1, vocab_size=VOCABULARY)
    tokenizer, folders = AutoTokenizer.from_pretrained(base), {}
    tokenizer.add_tokens(["<call>", "</call>"])
    tokenizer.add_tokens(["[CALLS]", "[WITH]"], special_tokens=True)
    for name, tokenizer.chat_template in TEMPLATES.items():
        folders[name] = shutil.copytree(base, tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
        tokenizer.save_pretrained(folders[name])
    return folders


def chat_of(folder):
    return aiodag.compile(LanguageModel(str(folder)).chat, launcher="inline")


@pytest.fixture(scope="module")
async def chat(folders):
    async with chat_of(folders["no tools"]) as dag:
        yield dag


def gathered(items):
    """The text, each call's name and arguments, and the finish reason."""
    dicts = [each for each in items if isinstance(each, dict)]
    calls = [call["function"] for each in dicts for call in each.get("tool_calls", ())]
    text = "".join(each for each in items if isinstance(each, str))
    return text, [(each["name"], each["arguments"]) for each in calls], dicts[-1]["finish_reason"]


def as_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


async def test_random_answers_follow_their_schema_beside_free_ones(chat):
    asked = [chat.execute(QUESTION, seed=seed, temperature=9, response_format=as_schema(SCHEMA)) for seed in range(12)]
    free = chat.execute(QUESTION, temperature=0, max_tokens=9)
    answers = [gathered(await each) for each in asked]
    for text, _, reason in answers:
        jsonschema.validate(json.loads(text), SCHEMA)
        assert reason == "stop"
    assert len({text for text, *_ in answers}) > 4
    assert await free == await chat.execute(QUESTION, temperature=0, max_tokens=9)
    cut = gathered(await chat.execute(QUESTION, max_tokens=1, response_format={"type": "json_object"}))
    assert cut == ("{", [], "length")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": as_schema({"type": "array", "uniqueItems": True})}, "response_format: .*uniqueItems"),
        ({"response_format": as_schema({"not": {}, "x-guidance": {"lenient": True}})}, "cannot be enforced"),
        ({"response_format": as_schema({"$ref": "other.json"})}, "cannot be enforced"),
        ({"response_format": as_schema({"enum": []})}, "Unsatisfiable"),
        ({"response_format": as_schema({"const": "a" * 2**20})}, "larger than the limit"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema: it is required"),
        ({"response_format": {"type": "yaml"}}, "response_format.type: "),
        ({"tools": TOOLS}, "tool_choice: auto needs a chat template that has tools"),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "run"}}}, "tool_choice: "),
        ({"tools": [{"type": "function", "function": {"name": 'a" | "b'}}]}, r"tools\[0\]: "),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"not": {}}}}]}
            | {"tool_choice": "required"},
            "tools: the schema cannot be enforced",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_enforced_is_refused(chat, fields, message):
    with pytest.raises(aiodag.InvalidInputError, match=message):
        await chat.execute(QUESTION, **fields)


@pytest.mark.parametrize("name", TEMPLATES)
async def test_a_required_or_named_call_is_made_with_any_template(folders, name):
    async with chat_of(folders[name]) as dag:
        choices = ["required"] * 5 + [{"type": "function", "function": {"name": "walk"}}]
        asked = [
            dag.execute(QUESTION, seed=seed, temperature=9, tools=TOOLS, tool_choice=choice)
            for seed, choice in enumerate(choices)
        ]
        answers = [gathered(await each) for each in asked]
        unasked = gathered(await dag.execute(QUESTION, temperature=0, max_tokens=5, tools=TOOLS, tool_choice="none"))
        assert unasked == gathered(await dag.execute(QUESTION, temperature=0, max_tokens=5))
    for text, calls, reason in answers:
        assert (text, bool(calls), reason) == ("", True, "tool_calls")
        for function, arguments in calls:
            jsonschema.validate(json.loads(arguments), {"walk": SCHEMA, "walk_home": {"const": {}}}[function])
    assert [function for function, _ in answers[-1][1]] == ["walk"]


def prompts_of(folder):
    return Prompts(folder, 2048, VOCABULARY)


async def read_back(folder, said, schema=None, tools=TOOLS):
    """What the answer is if the model says this, with `auto`. Each token must be one that it may say."""
    prompts = prompts_of(folder)
    text, functions = TextStream(prompts.tokenizer.backend_tokenizer, [], None), read_tools(tools, "auto")[0]
    answer, items = await Forms(prompts, VOCABULARY, [END]).answer(text, [END], schema, functions, False, True), []
    for token in [*prompts.tokenizer.encode(said), END]:
        if not answer.is_complete:
            assert answer.mask is None or answer.mask[token // 8] >> token % 8 & 1, f"{token} is barred"
            items.append(answer.add(token))
    return gathered([*items, *answer.finish(), {"finish_reason": answer.finish_reason}])


@pytest.mark.parametrize("name", OWN_FORMATS)
async def test_with_auto_the_calls_that_a_template_writes_are_read_back(folders, name):
    calls = [("walk", '{"size": 7, "unit": "km"}'), ("walk_home", "{}")]
    functions = [{"function": {"name": function, "arguments": json.loads(arguments)}} for function, arguments in calls]
    written = prompts_of(folders[name]).try_template([{"role": "", "content": "", "tool_calls": functions}], [])
    written = written.removeprefix(":").partition("<|endoftext|>")[0].strip().replace(', "id": ""', "")
    assert await read_back(folders[name], written) == ("", calls, "tool_calls")
    assert await read_back(folders[name], f"Yes. {written}") == ("Yes. ", calls, "tool_calls")
    assert await read_back(folders[name], written, SCHEMA) == ("", calls, "tool_calls")
    assert await read_back(folders[name], calls[0][1], SCHEMA) == (calls[0][1], [], "stop")
    named = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    for content in ('{"name": "Bob", "age": 3}', '{"name": "walk", "age": 3}'):
        assert await read_back(folders[name], content, named) == (content, [], "stop")
    for plain in ("No <call", '{"name": "Bob"}', '{"name": "walk", "age": 3} <us', "[CALL"):
        assert await read_back(folders[name], plain) == (plain, [], "stop")


async def test_arguments_come_in_any_order_but_each_once_and_with_the_required_ones(folders):
    properties = {"dry_run": {"type": "boolean"}, 'a "path"': {"$ref": "#/$defs/path"}, "n": {"type": "number"}}
    schema = {"properties": properties, "required": ['a "path"'], "$defs": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "delete", "parameters": schema}}]

    def call(*names):
        values = {"dry_run": True, 'a "path"': "a", "n": 1, "other": 1}
        arguments = "{" + ", ".join(f"{json.dumps(name)}: {json.dumps(values[name])}" for name in names) + "}"
        return arguments, read_back(folders["tokens"], f"[CALLS]delete[WITH]{arguments}", tools=tools)

    for names in [*itertools.permutations(properties), ['a "path"']]:
        arguments, reading = call(*names)
        assert await reading == ("", [("delete", arguments)], "tool_calls")
    for names in ([], ["n"], ['a "path"', "n", "n"], ['a "path"', "other"]):
        with pytest.raises(AssertionError, match="is barred"):
            await call(*names)[1]


async def test_a_bare_call_may_begin_with_its_type(folders):
    said = '{"type": "function", "name": "walk_home", "parameters": {}}'
    assert await read_back(folders["bare"], said) == ("", [("walk_home", "{}")], "tool_calls")


async def test_a_call_that_is_cut_off_gives_none_of_its_markup_as_text(chat):
    choice = {"type": "function", "function": {"name": "walk"}}
    early, late = [await chat.execute(QUESTION, max_tokens=count, tools=TOOLS, tool_choice=choice) for count in (4, 34)]
    text, ((name, arguments),), reason = gathered(late)
    assert (gathered(early), text, name, arguments[0], reason) == (("", [], "length"), "", "walk", "{", "length")


async def test_with_auto_a_call_that_the_model_begins_is_made_valid(folders):
    marker = prompts_of(folders["tags"]).tokenizer.convert_tokens_to_ids("<call>")
    async with chat_of(folders["tags"]) as dag:
        items = await dag.execute(QUESTION, tools=TOOLS, logit_bias={marker: 100}, parallel_tool_calls=False)
    text, ((function, _),), reason = gathered(items)
    assert (text, function[:4], reason) == ("", "walk", "tool_calls")


@pytest.mark.parametrize(
    ("name", "expected"), [("bare", '{"name": "walk", "parameters": {"a": 1}}'), ("no tools", '"arguments": {"a": 1}}')]
)
async def test_the_tools_and_the_earlier_calls_reach_the_prompt(folders, name, expected):
    call = {"id": "1", "type": "function", "function": {"name": "walk", "arguments": '{"a":1}'}}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    prompts = prompts_of(folders[name])
    prompt = prompts.tokenizer.decode(await prompts.from_messages(messages, read_tools(TOOLS, None)[0], {}))
    assert expected in prompt and "walk_home" in prompt and "tool:9" in prompt
