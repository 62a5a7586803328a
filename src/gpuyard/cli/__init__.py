"""One short module for each command: parse, call, show."""
