"""Synthetic images of one coloured shape, each with its own size, position, shade and background."""

import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

SIDE = 64
QUESTION = "What is this?"
COLOURS = {
    "red": (220, 50, 50),
    "green": (50, 200, 70),
    "blue": (60, 100, 230),
    "yellow": (230, 210, 50),
}
SHAPES = ("circle", "square", "triangle", "cross")


@dataclass(frozen=True)
class ShapeImage:
    """An image, labelled with the colour and the shape that it shows."""

    image: Image.Image
    colour: str
    shape: str

    @property
    def answer(self) -> str:
        return f"A {self.colour} {self.shape}."


def draw_images(count: int, seed: int) -> list[ShapeImage]:
    """Draws `count` distinct images."""
    rng = random.Random(seed)
    samples: dict[bytes, ShapeImage] = {}
    while len(samples) < count:
        sample = _draw(rng)
        samples[sample.image.tobytes()] = sample
    return list(samples.values())


def _draw(rng: random.Random) -> ShapeImage:
    colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
    fill = tuple(channel + rng.randint(-25, 25) for channel in COLOURS[colour])
    radius = rng.randint(20, 26)
    x, y = (SIDE // 2 + rng.randint(-5, 5) for _ in range(2))
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius

    image = Image.new("RGB", (SIDE, SIDE), (rng.randint(0, 40),) * 3)
    canvas = ImageDraw.Draw(image)
    if shape == "circle":
        canvas.ellipse((left, top, right, bottom), fill)
    elif shape == "square":
        canvas.rectangle((left, top, right, bottom), fill)
    elif shape == "triangle":
        canvas.polygon([(x, top), (right, bottom), (left, bottom)], fill)
    else:
        canvas.line((left, y, right, y), fill, width=radius // 2)
        canvas.line((x, top, x, bottom), fill, width=radius // 2)
    return ShapeImage(image, colour, shape)
