"""Have the target write the replies, here or on a server."""
