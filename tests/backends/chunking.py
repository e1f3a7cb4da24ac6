"""Splits data at generated positions."""

from itertools import pairwise

from hypothesis import settings
from hypothesis import strategies as st

fast_settings = settings(derandomize=True, deadline=None, max_examples=100, database=None)
SPLIT_FRACTIONS = st.lists(st.floats(0, 1), max_size=30)


def split_at_fractions(data, fractions):
    ends = sorted(int(fraction * len(data)) for fraction in fractions)
    return [data[start:end] for start, end in pairwise([0, *ends, len(data)])]
