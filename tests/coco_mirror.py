"""A tiny stand-in for COCO's captions and objects, in its publishers' archives, on loopback."""

import contextlib
import json
import zipfile

from servers import web_folder

CATEGORIES = {1: "person", 17: "cat", 18: "dog", 38: "kite"}
SPLITS = ["test", "val", "train", "restval", "train"]


@contextlib.contextmanager
def coco_mirror(folder, count=40):
    """Yields the flags for downloading from it. Image i has i % 3 objects, all of one kind."""
    karpathy, images, notes = [], {"train": [], "val": []}, {"train": [], "val": []}
    for i in range(count):
        split = SPLITS[i % 5]
        part = "train" if split == "train" else "val"
        number = 391890 + i
        file = f"COCO_{part}2014_{number:012}.jpg"
        category = list(CATEGORIES)[i % 4]
        words = ["a", "picture", "of", ("no", "one", "two")[i % 3], CATEGORIES[category]]
        sentences = [{"raw": " ".join(words).capitalize() + ".", "tokens": words}] * 5
        names = {"filename": file, "cocoid": number, "imgid": i}
        karpathy.append(names | {"split": split, "sentences": sentences})
        images[part].append({"id": number, "file_name": file, "width": 640, "height": 480})
        for j in range(i % 3):
            box = [300 * j, 10 * i, 200, 60]
            notes[part].append({"image_id": number, "category_id": category, "bbox": box})
    folder.mkdir()
    with zipfile.ZipFile(folder / "caption_datasets.zip", "w") as archive:
        archive.writestr("dataset_coco.json", json.dumps({"images": karpathy}))
    categories = [{"id": number, "name": name} for number, name in CATEGORIES.items()]
    with zipfile.ZipFile(folder / "annotations_trainval2014.zip", "w") as archive:
        for part in images:
            content = {"images": images[part], "annotations": notes[part], "categories": categories}
            archive.writestr(f"annotations/instances_{part}2014.json", json.dumps(content))
    with web_folder(folder) as server:
        yield ["--mirror", server.url, "--no-checksums"]
