"""`top`, the live view."""
