"""Assigns a request to workers, and limits how often it may be resumed on others."""
