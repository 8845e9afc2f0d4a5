"""Finds the recommendation that a command is to use."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from autotune.cli import options as o
from autotune.errors import InputError

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation

Which = Annotated[str | None, Argument(metavar="[RECOMMENDATION]", help="A file or a study. [default: the latest]")]


def prices_for(found: "Recommendation | None", price: str | None, gpu_hour_price: str | None) -> list[str | None]:
    """Return the two prices for a study: as given, else as it was tuned with. None leaves one to the project."""
    own = (found.price, found.gpu_hour_price) if found else (None, None)
    pairs = zip((price, gpu_hour_price), own, strict=True)
    return [str(then) if given is None and then is not None else given for given, then in pairs]


def is_file(which: str | None) -> bool:
    """Tell whether a user means a file, and not a study."""
    return bool(which and (os.path.isfile(which) or "/" in which or which.lower().endswith(".json")))


def recommendation_of(which: str | None, storage: str | None) -> "Recommendation":
    """Load the recommendation in a file or a study; by default, the latest in the store."""
    from autotune.store.recommendation import Recommendation

    if which and is_file(which):
        return Recommendation.load(which)
    store = o.store_of(storage)
    studies = [store.find(which)] if which else store.studies() or [store.latest()]
    if not (results := [study.recommendation for study in studies if study.recommendation]):
        if all(study.served for study in studies):
            raise InputError("A server has no recommendation, as its setting follows the load. Run `autotune serving`.")
        raise InputError(f"{which or store.shown} has no recommendation. Make one with `autotune run`.")
    return max(results, key=lambda each: each.origin.at)
