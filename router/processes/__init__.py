"""What a router process needs when it is one of several behind the same ports."""
