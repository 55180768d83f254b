"""Each of two actors runs in a process of its own. Run it, or serve it: aiodag serve examples/first_graph.py:graph"""

import asyncio

import aiodag


@aiodag.actor
class Text:
    def split(self, text: str) -> list[str]:
        return text.split()

    def longest(self, words: list[str], k: int = 1) -> list[str]:
        return sorted(words, key=len, reverse=True)[:k]


with aiodag.InputNode() as inp:
    graph = Text.bind().longest.bind(Text.bind().split.bind(inp.text), k=inp.k)


async def main() -> None:
    async with aiodag.compile(graph) as dag:
        print(await dag.execute(text="requests flow between actors", k=2))


if __name__ == "__main__":
    asyncio.run(main())
