"""Sampling, recordings and diagnosis."""
