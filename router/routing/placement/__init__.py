"""Chooses the way to serve a request. Pure: plain data and a clock value go in."""
