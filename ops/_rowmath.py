"""Operators for maths within rows."""
