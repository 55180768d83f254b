"""Graphs that print, log and fail. With SPANS set, it writes OpenTelemetry spans to that file."""

import logging
import os

import aiodag


@aiodag.actor
class Talker:
    def talk(self, text: str) -> str:
        print("heard", text)
        logging.getLogger("talker").warning("about %s", text)
        return text

    def spell(self, text: str):
        for letter in text:
            if letter == "!":
                raise ValueError("too loud")
            yield letter

    @aiodag.batch()
    def check(self, texts: list[str]) -> list:
        return [ValueError("no") if text == "bad" else text for text in texts]


left, right = Talker.options(name="left").bind(), Talker.options(name="right").bind()
with aiodag.InputNode() as inp:
    talk = right.check.bind(left.talk.bind(inp.prompt))
with aiodag.InputNode() as inp:
    spell = right.spell.bind(left.talk.bind(inp.prompt))
graphs = {"talk": talk, "spell": spell}

# Actors inherit the environment, so they get no SDK.
if path := os.environ.pop("SPANS", None):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export

    out = open(path, "w")  # noqa: SIM115
    exporter = export.ConsoleSpanExporter(out=out, formatter=lambda span: span.to_json(None) + "\n")
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
