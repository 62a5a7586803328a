"""A simulated driver and host, beneath `node`."""
