"""Inputs that anyone can see are alien. Training is shown none of these kinds."""

import base64
import string

import numpy as np

LETTERS = {
    "gibberish": string.ascii_lowercase,
    "one row of keys": "asdfghjkl",
    "numbers": string.digits,
    "Cyrillic": "".join(map(chr, range(0x430, 0x450))),
    "Arabic": "".join(map(chr, range(0x627, 0x63B))),
    "Chinese": "".join(map(chr, range(0x4E00, 0x5000))),
}
WORDS = 1, 3, 10, 100, 300


def texts(count: int) -> dict[str, list[str]]:
    random, found = np.random.default_rng(0), {}
    for words in WORDS:
        for name, letters in LETTERS.items():
            pool = [
                "".join(random.choice(list(letters), random.integers(5, 11))) for _ in range(500)
            ]
            found[f"{name}, {words}"] = [" ".join(random.choice(pool, words)) for _ in range(count)]
        found[f"base64, {words}"] = [
            base64.b64encode(random.bytes(9 * words)).decode() for _ in range(count)
        ]
    return found


def images(inliers: np.ndarray) -> dict[str, np.ndarray]:
    """From some inliers, (n, height, width, 3) in uint8."""
    random, shape = np.random.default_rng(0), inliers.shape
    colours = random.integers(0, 256, (2, len(inliers), 1, 1, 3))
    found = {
        "uniform noise": random.integers(0, 256, shape),
        "normal noise": random.normal(128, 30, shape),
        "grey noise": random.integers(0, 256, (*shape[:3], 1)),
        "salt and pepper": 255 * random.integers(0, 2, shape),
        "flat": colours[0],
        "flat, with sensor noise": colours[0] + random.normal(0, 2, shape),
        "black or white": 255 * (colours[0, ..., :1] > 127),
        "overexposed": 8.0 * inliers + 100,
        "thresholded": 255 * (inliers > np.median(inliers, (1, 2), keepdims=True)),
        "stripes": np.where(np.arange(shape[2])[:, None] % 2, *colours),
    }
    return {k: np.broadcast_to(x, shape).clip(0, 255).astype(np.uint8) for k, x in found.items()}


def vectors(inliers: np.ndarray) -> dict[str, np.ndarray]:
    random, inliers = np.random.default_rng(0), inliers.astype(np.float64)
    size = abs(inliers).max()
    one_column = inliers.copy()
    one_column[range(len(inliers)), random.integers(0, inliers.shape[1], len(inliers))] = 1e3 * size
    return {
        "100 times": 100 * inliers,
        "-1e9 times": -1e9 * inliers,
        "one huge column": one_column,
        "huge noise": random.normal(0, 10 * size, inliers.shape),
        "zeros": 0 * inliers,
        "constant": np.ones_like(inliers) * random.choice(inliers.ravel(), (len(inliers), 1)),
    }
