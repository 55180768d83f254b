"""Answers a request to transcribe an audio file, which comes as a form."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Response

from aiodag_server.http import fields as form_fields
from aiodag_server.http.context import RequestContext
from aiodag_server.http.payloads import formats, forms
from aiodag_server.http.payloads.results import Items
from aiodag_server.http.problems import Problem
from aiodag_server.http.replies import Reply, result_reply, stream_reply
from aiodag_server.protocols.base import BufferedItems, as_dict, converted, merge_fields
from aiodag_server.protocols.openai import bodies
from aiodag_server.protocols.openai.fields import Fields

Form = dict[str, list[forms.Part]]

_OWN_FIELDS = bodies.SCHEMAS["audio"]["properties"]


async def read_form(context: RequestContext) -> Form:
    if formats.body_format(context.content_type) != formats.FORM:
        raise Problem(415, f"the body must be {formats.FORM}, with the audio as the part `file`")
    parts = await context.compute(forms.parts_of, await context.read_body(), context.content_type)
    return {name.removesuffix("[]"): each for name, each in parts.items()}  # The SDK writes a list's name so.


def own_field(context: RequestContext, form: Form, name: str) -> Any:
    if name not in form:
        return None
    return form_fields.from_parts(name, form[name], _OWN_FIELDS.get(name, {}), context.tracker.decoder)


async def transcribe(context: RequestContext, fields: Fields, form: Form, events: formats.Framing) -> Response:
    """Empties `form`, which holds the file, before it waits."""
    if len(files := form.pop("file", [])) != 1:
        raise Problem(400, "file: the form must have one part of this name, with the audio")
    served = fields.served
    given = {name: own_field(context, form, name) for name in ("response_format", "stream") if name in form}
    request = converted(given, bodies.Transcription)
    if request.stream and request.response_format not in ("json", "text"):
        raise Problem(400, f"stream: it does not combine with the response_format {request.response_format}")

    def keywords() -> dict[str, Any]:
        body = {
            name: form_fields.from_parts(name, parts, fields.schema(name), context.tracker.decoder)
            for name, parts in form.items()
            if name in served.keywords and not form_fields.is_left_blank(parts, fields.schema(name))
        }
        is_live = any(each.is_live and each.keyword == "audio" for each in served.dag.plan.inputs)
        return fields.checked(body | {"audio": [files[0].data] if is_live else files[0].data})

    for name in {"language", "prompt", "temperature", "timestamp_granularities"} & form.keys() - served.keywords:
        fields.warn_unused(name)
    items = served.stream(context, (), await context.compute(keywords))
    form.clear()
    files.clear()
    if request.stream:
        return await stream_reply(context, _events(context, items), events)
    result = await context.wait(_whole(context, items))
    if request.response_format in ("json", "verbose_json"):
        return await result_reply(context, result)
    text = result["text"] + "\n" if request.response_format == "text" else _subtitles(result, request.response_format)
    reply = Reply(200, "text/plain; charset=utf-8", text.encode(errors="replace"))
    reply.raw_headers.append(formats.NO_SNIFFING)
    return reply


def _fields_of(item: Any) -> dict[str, Any]:
    found = {"text": item} if isinstance(item, str | None) else as_dict(item)
    if not (isinstance(found, dict) and isinstance(found.get("text"), str | None)):
        raise TypeError("a graph behind /v1/audio/transcriptions gives text, or a dict with `text`")
    return found | {"text": found.get("text") or ""}


async def _whole(context: RequestContext, items: Items) -> dict[str, Any]:
    buffered, pieces = BufferedItems(context), []
    merged: dict[str, Any] = {}
    async with contextlib.aclosing(items):
        async for item in items:
            buffered.add(item)
            pieces.append((found := _fields_of(item))["text"])
            merge_fields(merged, found)
    return merged | {"text": "".join(pieces)}


async def _events(context: RequestContext, items: Items) -> AsyncGenerator[dict[str, Any], None]:
    buffered, pieces = BufferedItems(context), []
    async with contextlib.aclosing(items):
        async for item in items:
            if piece := _fields_of(item)["text"]:
                buffered.add(piece)
                pieces.append(piece)
                yield {"type": "transcript.text.delta", "delta": piece}
    yield {"type": "transcript.text.done", "text": "".join(pieces)}


def _subtitles(result: dict[str, Any], form: str) -> str:
    if "segments" not in result:
        raise Problem(400, f"response_format: {form} needs `segments`, which this model does not give", started=True)

    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return (
            f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{',' if form == 'srt' else '.'}{thousandths:03}"
        )

    cues = ["WEBVTT\n"] if form == "vtt" else []
    for number, segment in enumerate(map(as_dict, result["segments"]), 1):
        # On one line and without markup, so that it cannot end its cue or begin another.
        text = " ".join(segment["text"].split()).replace("-->", "->")
        text = text.replace("&", "&amp;").replace("<", "&lt;") if form == "vtt" else text
        cues.append(f"{number}\n{clock(segment['start'])} --> {clock(segment['end'])}\n{text}\n")
    return "\n".join(cues)
