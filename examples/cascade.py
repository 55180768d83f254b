"""A small model answers unless it is unsure, and only then does a large one run.

Run it, or serve it: aiodag serve examples/cascade.py:sentiment
"""

import asyncio
import re

import aiodag

WORDS = {"great": 1, "wonderful": 1, "love": 1, "excellent": 1, "awful": -1, "terrible": -1, "hate": -1, "boring": -1}


@aiodag.actor
class Small:
    def classify(self, text: str) -> dict:
        words = re.findall(r"[\w']+", text.lower())
        score = sum(WORDS.get(word, 0) for word in words)
        if abs(score) < 2 or "not" in words:
            return {"answer": aiodag.SKIP, "unsure": text}
        return {"answer": {"label": "positive" if score > 0 else "negative", "by": "word list"}, "unsure": aiodag.SKIP}


@aiodag.actor
class Large:
    def __init__(self) -> None:
        from transformers import pipeline

        self.model = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    @aiodag.batch(max_size=16)
    def classify(self, texts: list[str]) -> list[dict]:
        results = self.model(texts, truncation=True, batch_size=len(texts))
        return [{"label": each["label"].lower(), "by": "distilbert"} for each in results]


with aiodag.InputNode() as inp:
    first = Small.bind().classify.bind(inp.text)
    sentiment = aiodag.either(first["answer"], Large.bind().classify.bind(first["unsure"]))


async def main() -> None:
    async with aiodag.compile(sentiment) as dag:
        for text in ("Great acting and a wonderful story.", "It was not great."):
            print(await dag.execute(text=text))


if __name__ == "__main__":
    asyncio.run(main())
