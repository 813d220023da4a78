"""Fits that outliers do not move. They know a fit only by its weights, `distances` and `min_points`."""
