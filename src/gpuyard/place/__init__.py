"""Traffic capture, the link graph, mapping and binding."""
