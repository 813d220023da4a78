"""Fits that minimise the error in a target."""
