"""Measures what one configuration loses against another, on given prompts."""
