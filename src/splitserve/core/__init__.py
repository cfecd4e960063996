"""What every layer shares: request types, block hashes, costs and errors."""
