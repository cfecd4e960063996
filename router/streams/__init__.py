"""Turns the tokens from workers into answers, and resumes them when a worker is lost."""
