"""English-like text from a small grammar, in which a subject fixes its verb and its place, so a model can learn it."""

import random

SCENES = [
    ("cat", "sat", "mat"),
    ("dog", "ran", "park"),
    ("doctor", "worked", "hospital"),
    ("teacher", "spoke", "school"),
    ("farmer", "walked", "field"),
    ("bird", "sang", "tree"),
    ("judge", "waited", "court"),
    ("sailor", "slept", "ship"),
    ("child", "played", "garden"),
    ("cook", "stood", "kitchen"),
]
QUALITIES = ["old", "young", "small", "quiet", "tired", "clever", "happy"]
MANNERS = ["slowly", "happily", "unhappily", "often", "again"]
ENDINGS = ["", "", "", " all day", " before noon", ", and it was good", " in Paris", " for 12 hours"]


def sentence(rng):
    subject, verb, place = rng.choice(SCENES)
    quality = f"{rng.choice(QUALITIES)} " * (rng.random() < 0.5)
    manner = f"{rng.choice(MANNERS)} " * (rng.random() < 0.3)
    near = "on" if place in ("mat", "ship") else "in"
    return f"The {quality}{subject} {manner}{verb} {near} the {place}{rng.choice(ENDINGS)}."


def lines(count=400, seed=0):
    """Distinct lines of one to eight sentences."""
    rng, made = random.Random(seed), {}
    while len(made) < count:
        made[" ".join(sentence(rng) for _ in range(rng.choice([1, 1, 2, 2, 3, 5, 8])))] = None
    return list(made)
