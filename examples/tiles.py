"""An image is cut into tiles, which are classified in batches and returned as one list. It needs Pillow.

aiodag serve examples/tiles.py:tiles
curl localhost:8000/graphs/tiles -H 'content-type: image/jpeg' --data-binary @photo.jpg
"""

import io
from collections.abc import Iterator

import numpy
from PIL import Image, ImageOps

import aiodag

SIZE = 224
MOST_PIXELS = 50_000_000
MEAN, DEVIATION = numpy.float32([0.485, 0.456, 0.406]), numpy.float32([0.229, 0.224, 0.225])


@aiodag.actor
class Cutter:
    def cut(self, image: bytes) -> Iterator[dict]:
        try:
            picture = Image.open(io.BytesIO(image))
            if picture.width * picture.height > MOST_PIXELS:
                raise aiodag.InvalidInputError(f"image: it has more than {MOST_PIXELS} pixels")
            picture = ImageOps.exif_transpose(picture).convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise aiodag.InvalidInputError(f"image: it cannot be read: {error}") from None
        for y in range(0, picture.height, SIZE):
            for x in range(0, picture.width, SIZE):
                yield {"x": x, "y": y, "pixels": numpy.asarray(picture.crop((x, y, x + SIZE, y + SIZE)))}


@aiodag.actor(threads=2)
class Classifier:
    def __init__(self) -> None:
        from transformers import AutoModelForImageClassification

        self.model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").requires_grad_(False)

    @aiodag.batch(max_size=16)
    def classify(self, tiles: list[dict]) -> list[dict]:
        import torch

        pixels = (numpy.stack([tile["pixels"] for tile in tiles]) / numpy.float32(255) - MEAN) / DEVIATION
        scores, labels = self.model(torch.from_numpy(pixels).permute(0, 3, 1, 2)).logits.softmax(-1).max(-1)
        return [
            {"x": tile["x"], "y": tile["y"], "label": self.model.config.id2label[int(label)], "score": float(score)}
            for tile, label, score in zip(tiles, labels, scores, strict=True)
        ]


with aiodag.InputNode() as inp:
    tiles = aiodag.whole(Classifier.bind().classify.bind(Cutter.bind().cut.bind(inp.image)))
