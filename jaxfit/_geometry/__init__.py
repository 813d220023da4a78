"""Fits that minimise orthogonal distance."""
