"""Fitting networks with Lightning, and refining their last layers."""
