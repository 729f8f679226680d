"""A confidence interval for a mean over tokens, when only the documents are independent."""

import math
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Change:
    """After minus before, and the ends of its 95% confidence interval. One document gives no interval."""

    value: float
    low: float | None
    high: float | None


def change_over_documents(differences: np.ndarray, targets: np.ndarray) -> Change:
    """From each document's summed difference and its number of targets, both (documents,).

    The variance is the jackknife's, leaving out a document at a time. Unlike the usual clustered estimate, it does
    not shrink when a few long documents hold most of the targets.
    """
    differences, targets = differences[targets > 0], targets[targets > 0]
    count, value = len(targets), float(differences.sum() / targets.sum())
    if count < 2:
        return Change(value, None, None)
    shifts = (differences - value * targets) / (targets.sum() - targets)
    margin = student_quantile(count - 1) * math.sqrt((count - 1) / count * np.square(shifts).sum())
    return Change(value, value - margin, value + margin)


def student_quantile(degrees: int) -> float:
    """The bound that holds ``CONFIDENCE`` of Student's t on both sides of zero."""
    # With t = sqrt(degrees) tan(angle), the density of the angle is a power of its cosine.
    degrees = min(degrees, 10_000)  # from here on it is the normal's to four digits
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles))
