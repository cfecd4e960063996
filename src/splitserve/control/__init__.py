"""The controller: keeps workers alive on Ray or in pods, and scales them."""
