"""Lending idle time to background jobs, which give way."""
