"""Networks, action distributions and the trained family."""
