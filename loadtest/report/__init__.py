"""Shows results: in the terminal, and as one HTML file."""
