"""Hypothesis strategies and assertions for testing code that uses JaggedTensor."""

from hypothesis import strategies as st


def lengths(*, max_batch_size: int = 8, max_length: int = 64) -> st.SearchStrategy[list[int]]:
    """Row lengths that favour the hard cases: empty rows, an empty batch and one long row."""
    length = st.one_of(st.integers(0, min(3, max_length)), st.integers(0, max_length))
    return st.lists(length, max_size=max_batch_size)
