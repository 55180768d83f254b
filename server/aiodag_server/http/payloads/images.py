"""Turns an image file into an upright PIL image, within a limit on the pixels of one request."""

import contextvars
import io
from collections.abc import Callable
from typing import Any

from aiodag.client import wire
from aiodag_server.http.offloading import call_on_loop
from aiodag_server.http.problems import Problem

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow reads dozens more. Some of those run other programs, and few have been hardened against strangers' files."""

_PILLOWS_LIMIT = 89_478_485
"""This limit holds for an image that its input's schema does not show, because no request counts its pixels."""

_allowance: contextvars.ContextVar[list[int]] = contextvars.ContextVar("aiodag_pixels")
"""It holds the limit, and the pixels so far."""
_hold: contextvars.ContextVar[Callable[[int], None] | None] = contextvars.ContextVar("aiodag_hold", default=None)


def is_image_class(cls: Any) -> bool:
    return (cls.__module__, cls.__name__) == ("PIL.Image", "Image")


def begin_counting(most_pixels: int) -> contextvars.Token[list[int]]:
    """The images that are opened until `end_counting` may have this many pixels in all."""
    return _allowance.set([most_pixels, 0])


end_counting = _allowance.reset


def within_budget(hold: Callable[[int], None], function: Callable[..., Any], *args: Any) -> Any:
    """Offload this in the place of `function`. Before an image is decoded, `hold` is told the bytes of all so far."""
    _hold.set(hold)
    return function(*args)


def open_image(data: Any) -> Any:
    from PIL import Image, UnidentifiedImageError

    if not isinstance(data, bytes | bytearray):
        raise ValueError("an image must be a file, or its bytes in base64")
    allowance = _allowance.get([_PILLOWS_LIMIT, 0])
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN])
        allowance[1] += image.width * image.height
        if allowance[1] > allowance[0]:
            size = f"an image of {image.width} by {image.height}"
            raise Problem(413, f"{size} takes the request past the limit of {allowance[0]} pixels")
        if hold := _hold.get():
            call_on_loop(hold, 4 * allowance[1])
        return wire.upright(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limit = min(allowance[0], 2 * (Image.MAX_IMAGE_PIXELS or 0))
        raise Problem(413, f"an image is larger than the limit of {limit} pixels") from None
    except UnidentifiedImageError:
        found = f"these {len(data)} bytes are not" if data else "the file is empty, and not"
        raise ValueError(f"{found} an image in one of these formats: {', '.join(_FORMATS)}") from None
    except Problem:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types for a damaged file.
        raise ValueError(f"the image is damaged: {error}") from None
