"""Weighted means and covariances: the one pass over the data that closed-form fits share."""
