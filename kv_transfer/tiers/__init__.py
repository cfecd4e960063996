"""The cache tiers below the device: host memory and local disk."""
