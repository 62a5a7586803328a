"""Tables, the terminal UI and HTML."""
