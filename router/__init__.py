"""The front of the cluster: validates, tokenises, places, and streams text back."""
