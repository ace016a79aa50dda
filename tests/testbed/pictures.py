"""Fashion-MNIST as people would have it: class folders with every usual oddity."""

import unicodedata

from PIL import Image

from kfp_trainjob.trainer.data.builtin import fashion_mnist_data

CLASSES = {1: "pantalón", 7: "sneaker", 8: "bag"}
_TURNED = Image.Exif()
_TURNED[0x0112] = 6
FORMS = [
    (".png", lambda image: image, {}),
    (".JPG", lambda image: image.convert("RGB").resize((90, 80)), {}),
    (".jpeg", lambda image: image.convert("RGB").convert("CMYK"), {}),
    (".PNG", lambda image: image.convert("RGBA").resize((40, 40)), {}),
    (".jpg", lambda image: image.rotate(90), {"exif": _TURNED}),
]


def write(source, folder, each):
    pixels, labels = fashion_mnist_data.load("train", str(source))
    for label, name in CLASSES.items():
        home = folder / unicodedata.normalize("NFD", name)
        (home / ".ipynb_checkpoints").mkdir(parents=True, exist_ok=True)
        for number, row in enumerate([r for r, own in enumerate(labels) if own == label][:each]):
            suffix, change, options = FORMS[number % len(FORMS)]
            image = Image.frombytes("L", (28, 28), pixels[row * 784 : (row + 1) * 784])
            change(image).save(home / f"{number}é{suffix}", **options)
        image.save(home / ".ipynb_checkpoints" / "copy.png")
    (folder / "__MACOSX" / "bag").mkdir(parents=True, exist_ok=True)
    for litter in (".DS_Store", "bag/Thumbs.db", "__MACOSX/bag/._0.png", "bag/broken.jpg"):
        (folder / litter).write_bytes(b"litter")
    return folder
