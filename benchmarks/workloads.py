"""The work, which is the same for every entrant."""

WORKERS = 2
MAX_BATCH = 64
IN_FLIGHT = 256


def echo(x: int) -> int:
    return x


class Echo:
    def __call__(self, batch: list[int]) -> list[int]:
        return list(batch)


def check(x: int, result: object) -> None:
    if result != x:
        raise ValueError(f"wrong result: input {x} gave {result!r}")
