"""Modules of our own, for the layers that transformers' attention function does not cover."""

from splitserve.models.general.mixer import Mixer

# By the name of the transformers class that each takes over from.
MIXERS: dict[str, type[Mixer]] = {}
