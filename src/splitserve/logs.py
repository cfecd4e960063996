"""One log format for every process."""

import logging
import os


def configure_logging() -> None:
    """Call it before gRPC or transformers is imported: both read their level only once."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("splitserve").setLevel(logging.INFO)
