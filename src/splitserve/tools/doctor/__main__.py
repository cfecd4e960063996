"""`splitserve doctor --device`, for a checkout on a GPU machine with only torch and Triton."""

import sys

from splitserve.tools.doctor.device import check_device

if __name__ == "__main__":
    sys.exit(0 if check_device() else 1)
