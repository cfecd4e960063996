"""The setups that a number of GPUs allows, given the size of each role's workers."""

from splitserve.config import Config
from splitserve.tools.planner.goodput import Setup


def worker_sizes(config: Config) -> list[int]:
    """That a search uses. Colocated workers are tried in each."""
    given = {config.tensor_parallel_size} - {1}
    return sorted({config.ranks("prefill"), config.ranks("decode"), *given})


class Budget:
    """Its splits have places from 1, by their prefill workers. Place 0 is colocated workers'."""

    def __init__(self, config: Config, gpus: int) -> None:
        base, sizes = (
            Setup.of(config)._replace(prefill=0, decode=0, colocated=0),
            worker_sizes(config),
        )
        prefill, decode, _ = base.sizes
        self.gpus = gpus
        self.colocated = [
            base._replace(
                colocated=gpus // size,
                tensor_parallel_size=size if sizes != [1] else None,
                prefill_tensor_parallel_size=None,
                decode_tensor_parallel_size=None,
            )
            for size in sizes
            if size <= gpus
        ]
        # Of splits with as many decode workers, the last leaves no room for another worker.
        most = {(gpus - n * prefill) // decode: n for n in range(1, (gpus - decode) // prefill + 1)}
        self.splits = [base._replace(prefill=n, decode=rest) for rest, n in most.items()]
        self.places = len(self.splits) + 1
        self._places = {split.prefill: place for place, split in enumerate(self.splits, 1)}

    def place(self, setup: Setup) -> int:
        return self._places.get(setup.prefill, 0)

    def at(self, place: int) -> list[Setup]:
        return [self.splits[place - 1]] if place else self.colocated

    def moved(self, setup: Setup, place: int) -> Setup:
        """The split at that place, with this one's settings."""
        split = self.splits[place - 1]
        return setup._replace(prefill=split.prefill, decode=split.decode)

    def enlarged(self, setup: Setup, smaller: "Budget") -> Setup:
        if setup.colocated:
            return setup._replace(colocated=self.gpus // setup.sizes[2])
        return self.moved(setup, round(smaller.place(setup) * self.places / smaller.places))
