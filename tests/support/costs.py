from splitserve.core.costs import StepCost


class SteadyCost(StepCost):
    """About that of a real model on one core, so that no placement depends on this machine."""

    def __init__(self):
        super().__init__({1: 15, 4: 17, 16: 40, 64: 140}, 0.002, 0.8, 0.0005)

    def observe(self, **_):
        pass
