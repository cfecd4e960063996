"""The operations a model is written in, once per kind of device."""
