"""Numerical tools that know nothing of any particular fit."""
