"""These are the models and the texts that the benchmarks of real models share with their peers."""

import random

LANGUAGE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
RERANKING = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOPICS = ["rivers", "trains", "bread", "music", "planets", "chess", "forests", "bridges"]
TOPICS += ["coffee", "winter", "bees", "maps", "glass", "ships", "clocks", "rain"]
NEAREST, BEST = 8, 3
"""Retrieval reranks this many of the nearest documents, and answers with this many."""


def documents() -> list[str]:
    chance = random.Random(0)
    return [
        f"Note {number} is about {' '.join(chance.choices(TOPICS, k=chance.randint(4, 20)))}." for number in range(1000)
    ]


def queries(count: int) -> list[str]:
    chance = random.Random(1)
    return ["What do {} have to do with {}?".format(*chance.sample(TOPICS, 2)) for _ in range(count)]
