"""Trains a small EAGLE-3 head for a model, on text that the model writes itself."""
