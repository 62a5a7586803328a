"""`batch`: a file of commands, run as many at once as pays."""
