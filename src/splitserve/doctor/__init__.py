"""The checks that `splitserve doctor` and a starting worker share."""
