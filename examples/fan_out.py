"""One text goes to two models at once. Run it, or serve it: aiodag serve examples/fan_out.py:triage"""

import asyncio

import torch

import aiodag

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF_A_GPU = 0.5 if DEVICE == "cuda" else 0


@aiodag.actor(num_gpus=HALF_A_GPU)
class Sentiment:
    def __init__(self, model: str) -> None:
        from transformers import pipeline  # Here, so that only the actor spends the seconds to load it.

        self.classifier = pipeline("text-classification", model, device=DEVICE)

    def classify(self, text: str) -> str:
        return self.classifier(text, truncation=True)[0]["label"].lower()


@aiodag.actor(num_gpus=HALF_A_GPU)
class Topics:
    def __init__(self, model: str, topics: list[str]) -> None:
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModel.from_pretrained(model).to(DEVICE)
        self.topics = topics
        self.vectors = torch.stack([self.embed(topic) for topic in topics])

    @torch.inference_mode()
    def embed(self, text: str) -> torch.Tensor:
        tokens = self.tokenizer(text, truncation=True, return_tensors="pt").to(DEVICE)
        return torch.nn.functional.normalize(self.model(**tokens).last_hidden_state[0].mean(0), dim=0)

    def nearest(self, vector: torch.Tensor) -> str:
        return self.topics[int((self.vectors @ vector).argmax())]


sentiment = Sentiment.bind("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
topics = Topics.bind("sentence-transformers/all-MiniLM-L6-v2", ["delivery", "billing", "food"])

with aiodag.InputNode() as inp:
    vector = topics.embed.bind(inp.text)  # Its reader is on the same actor, so it is never copied.
    triage = aiodag.MultiOutputNode(
        {"sentiment": sentiment.classify.bind(inp.text), "topic": topics.nearest.bind(vector)}
    )


async def main() -> None:
    texts = ["The soup was wonderful.", "You charged my card twice, which is awful."]
    async with aiodag.compile(triage) as dag:
        for result in await asyncio.gather(*(dag.execute(text=text) for text in texts)):
            print(result)


if __name__ == "__main__":
    asyncio.run(main())
