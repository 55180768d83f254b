"""An uploaded picture is cut into tiles. Two replicas classify them in batches, and the labels are merged.

aiodag serve examples/tiles.py:tiles
curl localhost:8000/graphs/tiles -F image=@photo.jpg
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterator

import numpy
from PIL import Image

import aiodag

SIZE = 224
MEAN, DEVIATION = numpy.float32([0.485, 0.456, 0.406]), numpy.float32([0.229, 0.224, 0.225])


@aiodag.actor
class Pictures:
    def cut(self, image: Image.Image) -> Iterator[dict]:
        picture = image.convert("RGB")
        for y in range(0, picture.height, SIZE):
            for x in range(0, picture.width, SIZE):
                yield {"x": x, "y": y, "pixels": numpy.asarray(picture.crop((x, y, x + SIZE, y + SIZE)))}

    async def merge(self, labelled: AsyncIterator[dict]) -> dict:
        tiles = [tile async for tile in labelled]
        return {"labels": dict(Counter(tile["label"] for tile in tiles).most_common()), "tiles": tiles}


@aiodag.actor(replicas=2)
class Classifier:
    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").requires_grad_(False)

    @aiodag.batch(max_size=4)
    def classify(self, tiles: list[dict]) -> list[dict]:
        import torch

        pixels = (numpy.stack([tile["pixels"] for tile in tiles]) / numpy.float32(255) - MEAN) / DEVIATION
        scores, labels = self.model(torch.from_numpy(pixels).permute(0, 3, 1, 2)).logits.softmax(-1).max(-1)
        return [
            {"x": tile["x"], "y": tile["y"], "label": self.model.config.id2label[int(label)], "score": float(score)}
            for tile, label, score in zip(tiles, labels, scores, strict=True)
        ]


pictures, classifier = Pictures.bind(), Classifier.bind()
with aiodag.InputNode() as inp:
    labelled = classifier.classify.bind(pictures.cut.bind(inp.image)).spread()
    tiles = pictures.merge.bind(aiodag.whole(labelled))
