"""Seeded noise for tests of statistical claims."""

import math

import numpy as np


def generate_correlated_noise(generator, sample_count, deviation, time_constant):
    """A stationary AR(1) series whose correlation falls to 1/e after `time_constant` samples."""
    correlation = math.exp(-1 / time_constant)
    values = [generator.normal(0, deviation)]
    for shock in generator.normal(0, deviation * math.sqrt(1 - correlation**2), sample_count - 1):
        values.append(correlation * values[-1] + shock)
    return np.array(values)
