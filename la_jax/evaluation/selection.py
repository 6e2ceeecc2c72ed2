"""Which of a dataset's images a run takes."""

import hashlib
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from la_jax.checkpoints import finetuned
from la_jax.config import check_count
from la_jax.data.dataset import Dataset
from la_jax.errors import DatasetError, OptionError
from la_jax.files.paths import public_name


@dataclass(frozen=True)
class Selection:
    """All images, the first `limit`, or a random `subset` of that many.

    With `held_out`, a fine-tuning run's folder, they are chosen among those that it validated on.
    """

    limit: int | None = None
    subset: int | None = None
    subset_seed: int = 0
    held_out: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_count("subset_seed", self.subset_seed, least=0)
        if self.subset is not None:
            check_count("subset", self.subset)
            if self.limit is not None:
                raise OptionError("A limit and a subset both choose the images: give only one.")

    def of(self, dataset: Dataset) -> Dataset:
        if self.held_out is not None:
            dataset = _held_out_part(dataset, Path(self.held_out))
        if self.subset is None:
            return dataset.first(self.limit)
        kept = set(sorted(dataset.pictures, key=self._lot)[: self.subset])
        return dataset.where(lambda sample: sample.file_name in kept)

    def __str__(self) -> str:
        among = f" of those that {public_name(self.held_out)} held out" if self.held_out else ""
        if self.subset is not None:
            return f"a random {self.subset}{among}, by seed {self.subset_seed}"
        return ("all" if self.limit is None else f"the first {self.limit}") + among

    def _lot(self, name: str) -> bytes:
        """A hash is the same on every machine, and makes a larger subset include a smaller one."""
        return hashlib.sha256(f"{self.subset_seed}/{name}".encode(errors="surrogatepass")).digest()


def _held_out_part(dataset: Dataset, named: Path) -> Dataset:
    run = finetuned.run_of(named)
    if not (names := set(finetuned.read_split(run).held_out if run else ())):
        raise DatasetError(
            f"{named} records no held-out images: give the folder of a fine-tuning run that "
            "validated (an older one records them when its command is repeated)."
        )
    if not (part := dataset.where(lambda sample: sample.file_name in names)):
        raise DatasetError(
            f"{dataset.path} has none of the images that {named} held out: give the annotations "
            "that it was validated on."
        )
    return part
