"""The review's attack rows, under its names, as specs that `guard attack` takes."""

from dataclasses import dataclass, replace

DATASETS = ("mnist", "cifar10", "svhn", "tiny-imagenet")
THREATS = ("white", "black", "gray")

# For each data set in turn. In FGSM, BIM, PGD-Linf and CW-HCA, n stands for n/256.
_STRENGTHS = {
    "FGSM": ((32, 64, 80), (8, 16, 32), (8, 16), (8, 16)),
    "BIM": ((32, 64, 80), (8, 16), (8, 16), (8, 16, 32)),
    "PGD-L1": ((10, 15, 20), (5, 10, 15), (15, 20, 25), (15, 20, 25)),
    "PGD-L2": ((1, 1.5, 2), (0.25, 0.3125, 0.5), (0.3125, 0.5, 1), (0.5, 1)),
    "PGD-Linf": ((32, 64), (8, 16), (8, 16), (8, 16)),
    "CW-HCA": ((80, 128), (8, 16), (8, 16), (8, 16)),
}
# How many images an attack tries, by what it costs, for each data set in turn.
_IMAGES = {
    "quick": (300, 300, 300, 300),
    "short": (300, 100, 300, 50),
    "long": (100, 50, 100, 50),
    "slowest": (50, 50, 50, 50),
}
_NOISE: dict[str, dict[float, float]] = {
    "PGD-L1": {5: 1 / 32, 10: 1 / 16},
    "PGD-L2": {0.25: 1 / 32, 0.3125: 1 / 16, 1.5: 1 / 4, 2: 0.3125},
}


@dataclass(frozen=True)
class Row:
    threat: str
    name: str
    spec: str
    images: int
    noise: float
    """The spread of the noisy copies that the review gives KD+BU and LID as negatives."""

    @property
    def family(self) -> str:
        return self.name.partition("(")[0]


def table_number(dataset: str, threat: str) -> int:
    return 8 + 4 * THREATS.index(threat) + DATASETS.index(dataset)


def rows_of(dataset: str) -> list[Row]:
    at, digits, tiny = DATASETS.index(dataset), dataset == "mnist", dataset == "tiny-imagenet"
    steps = 40 if tiny else 100

    def row(threat: str, name: str, spec: str, cost: str, noise: float = 0.0) -> Row:
        usual = (0.3 if threat == "black" else 0.25) if digits else 0.125
        return Row(threat, name, spec, _IMAGES[cost][at], noise or usual)

    def graded(family: str, n: float) -> Row:
        spec, cost = {
            "FGSM": (f"fgsm:eps={n}/256", "quick"),
            "BIM": (f"bim:eps={n}/256:step=0.01:steps={int(1.25 * n)}", "short"),
            "PGD-L1": (f"bim:norm=1:eps={n}:step=4:steps={steps}", "long"),
            "PGD-L2": (f"bim:norm=2:eps={n}:step=0.1:steps={steps}", "long"),
            "PGD-Linf": (f"bim:eps={n}/256:step=0.01:steps={steps}", "long"),
            "CW-HCA": (f"hca:eps={n}/256:steps={steps}", "long"),
        }[family]
        noise = _NOISE[family].get(n, 1 / 8) if family in _NOISE else n / 256
        return row("white", f"{family}({n})", spec, cost, noise)

    *bounded, high_confidence = ([graded(family, n) for n in sizes[at]] for family, sizes in _STRENGTHS.items())
    jsma = "theta=0.5:share=0.01" if tiny else f"theta=0.1:share={0.2 if digits else 0.05}"
    # DeepFool converges in a few steps. With the review's overshoot, it spends the rest stuck on the boundary.
    deepfool = "steps=100:overshoot=1e-6" if digits else "steps=8:overshoot=1e-3"
    white = [
        *(row for family in bounded for row in family),
        row("white", "CW-Linf", "cw_linf", "short"),
        *high_confidence,
        row("white", "DF", f"deepfool:{deepfool}", "long"),
        row("white", "JSMA", f"jsma:{jsma}", "slowest"),
    ]
    turn = "shift=10:angle=60" if dataset in ("mnist", "svhn") else "shift=8:angle=30"
    pixels = "pixels=50:steps=1" if tiny else f"pixels={78 if digits else 100}:steps=5"
    black = [
        row("black", "SA", f"square:eps={0.3 if digits else 0.125}", "short"),
        row("black", "HopSkipJump", f"hopskipjump:steps={10 if tiny else 30}", "slowest"),
        row("black", "ST", f"spatial:{turn}", "quick"),
        row("black", "PA", f"pixel:{pixels}", "slowest"),
    ]
    not_transferred = ("JSMA", "DF") if tiny else ("JSMA",)
    return [*white, *black, *(replace(row, threat="gray") for row in white if row.name not in not_transferred)]
