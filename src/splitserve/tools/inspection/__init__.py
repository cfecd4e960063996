"""`splitserve inspect`: how a model would be served, from its small files alone."""
