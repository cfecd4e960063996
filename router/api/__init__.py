"""One folder for each protocol. An adapter parses a request and writes its reply."""
