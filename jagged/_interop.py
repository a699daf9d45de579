"""Conversions between `(values, offsets)` and other libraries' jagged types."""
