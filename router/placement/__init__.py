"""Chooses the route for a request. Pure: plain data and a clock value go in."""
