"""One actor class for most tests. Its methods run what they are given, so one set of processes serves them all."""

import asyncio
import itertools
import os

import aiodag


@aiodag.actor
class Kit:
    def echo(self, value):
        return value

    def gather(self, *args, **kwargs):
        return args, kwargs

    def add(self, value, amount=1):
        return value + amount

    def apply(self, function, *args):
        return function(*args)

    async def apply_async(self, function, *args):
        return await function(*args)

    def generate(self, function, *args):
        yield from function(*args)

    async def generate_async(self, function, *args):
        items = function(*args)
        try:
            async for item in items:
                yield item
        finally:
            await items.aclose()

    def count(self, stop):
        yield from range(stop)

    async def total(self, items):
        return sum([item async for item in items])

    def note(self, journal, entry, *_):
        journal.write(entry)
        return entry

    def block(self, journal, value):
        journal.write(f"blocked {value}")
        journal.block_until("go")
        return value

    async def hang(self, journal, value):
        journal.write(f"waiting {value}")
        try:
            await journal.sees("go")
        except asyncio.CancelledError:
            journal.write(f"cancelled {value}")
            raise
        return value

    def endless(self, journal):
        try:
            for number in itertools.count():
                journal.write(number)
                yield number
        finally:
            journal.write("closed")

    def fail(self, error, *_):
        raise error

    def pid(self):
        return os.getpid()
