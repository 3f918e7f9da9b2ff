"""The values of the `source` column: the public datasets, aliases for small sources, and confounding with the label."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..models.labels import NORMAL
from .examples import NO_SOURCE, TRAIN, VALIDATION

MIN_CLASS_SIZE = 10  # a label with fewer images in a source is too rare there to learn or to test
# A source below either count may be named after a patient or a file, so its name is not published.
MIN_SITE_IMAGE_COUNT = 20
MIN_SITE_GROUP_COUNT = 10
_ALIAS_PATTERN = re.compile(r"source \d+")
_MIN_CONFOUNDING_GAP = 0.8  # some sources' fraction of one label, minus their fraction of the other labels
_MAX_NAMED_SOURCES = 4
_RADIOGRAPHY_CREDIT = "through the COVID-19 Radiography Database (Chowdhury et al. 2020; Rahman et al. 2021)"


@dataclass(frozen=True)
class DataSource:
    """A public dataset.

    Attributes:
        description: Its population, as a report shows it.
        has_patient_ids: Whether its groups in the training dataset are patients.
        may_leak_patients: Whether it is distributed without patient ids and split between train and test.
        is_adult_before_2020: Whether it holds adults, none of whom can have had COVID-19.
    """

    name: str
    authors: str
    terms: str
    description: str = ""
    has_patient_ids: bool = True
    may_leak_patients: bool = False
    is_adult_before_2020: bool = False

    @property
    def credit(self) -> dict[str, str]:
        """An entry of `data.credits` in `run.json`."""
        return {"name": self.name, "authors": self.authors, "terms": self.terms}


SOURCES = {
    "nih": DataSource(
        name="ChestX-ray14 (nihcc.app.box.com/v/ChestXray-NIHCC)",
        authors="Wang, Peng, Lu, Lu, Bagheri and Summers, CVPR 2017; NIH Clinical Center",
        terms="unrestricted, with the link, the citation and credit to the NIH Clinical Center",
        description="mostly adults, United States",
        is_adult_before_2020=True,
    ),
    "rsna": DataSource(
        name="RSNA Pneumonia Challenge",
        authors=f"RSNA and the NIH Clinical Center, {_RADIOGRAPHY_CREDIT}",
        terms="academic, non-commercial use",
        description="adults, United States",
        may_leak_patients=True,
        is_adult_before_2020=True,
    ),
    "kermany": DataSource(
        name="Guangzhou paediatric chest X-rays (Mendeley Data rscbjbr9sj, version 2)",
        authors="Kermany, Zhang and Goldbaum 2018",
        terms="CC BY 4.0",
        description="children, Guangzhou",
    ),
    "cohen": DataSource(
        name="COVID-19 image data collection (github.com/ieee8023/covid-chestxray-dataset)",
        authors="Cohen, Morrison and Dao 2020",
        terms="each image has its own licence; those that forbid derivatives are not used",
        description="published case reports",
    ),
    "bimcv": DataSource(
        name="BIMCV-COVID19+",
        authors=f"BIMCV, Valencia, {_RADIOGRAPHY_CREDIT}",
        terms="academic, non-commercial use",
        description="adults with COVID-19, Valencia",
        has_patient_ids=False,
        may_leak_patients=True,
    ),
    "hannover": DataSource(
        name="COVID-19 image repository (doi 10.6084/m9.figshare.12275009)",
        authors="Hannover Medical School",
        terms="CC BY 3.0",
        description="adults with COVID-19, Hannover; external",
    ),
    "actualmed": DataSource(
        name="Actualmed COVID-19 chest X-rays (github.com/agchung/Actualmed-COVID-chestxray-dataset)",
        authors="The COVID-Net team, Actualmed and Universitat Jaume I",
        terms="research use",
        description="adults, Spain; external",
    ),
    "tbx11k": DataSource(
        name="TBX11K",
        authors="Liu et al., CVPR 2020",
        terms="CC BY 4.0",
        description="adults with tuberculosis, China",
        has_patient_ids=False,
        is_adult_before_2020=True,
    ),
    "shenzhen": DataSource(
        name="Shenzhen chest X-ray set",
        authors="Jaeger et al. 2014; US National Library of Medicine and Shenzhen No. 3 People's Hospital",
        terms="research use; no redistribution",
        description="adults, Shenzhen",
        has_patient_ids=False,
        is_adult_before_2020=True,
    ),
}
LUNG_MASKS = DataSource(
    name="Lung masks (github.com/v7labs/covid-19-xray-dataset)",
    authors="V7 and the annotators of CloudFactory",
    terms="CC BY 4.0",
)


def get_credits(sources: Iterable[str]) -> list[dict[str, str]]:
    """The credits of the public datasets among `sources`, in the order of `SOURCES`."""
    names = set(sources)
    return [source.credit for name, source in SOURCES.items() if name in names]


def list_run_sources(run: Mapping[str, Any]) -> set[str]:
    """The sources that the model of a `run.json` was trained or selected on."""
    counts = run.get("data", {}).get("counts", {})
    return {*counts.get(TRAIN, {}), *counts.get(VALIDATION, {})}


def choose_source_aliases(image_counts: Mapping[str, int], group_counts: Mapping[str, int]) -> dict[str, str]:
    """`source 1`, `source 2`... for each small source. One that `group_counts` lacks has a group for each image."""

    def is_publishable(source: str) -> bool:
        if source in SOURCES or source == NO_SOURCE or _ALIAS_PATTERN.fullmatch(source):
            return True
        group_count = group_counts.get(source, image_counts[source])
        return image_counts[source] >= MIN_SITE_IMAGE_COUNT and group_count >= MIN_SITE_GROUP_COUNT

    aliases = (f"source {number}" for number in itertools.count(1))
    unused_aliases = (alias for alias in aliases if alias not in image_counts)
    return {source: next(unused_aliases) for source in image_counts if not is_publishable(source)}


def choose_aliases_from_rows(sources: Sequence[str], groups: Sequence[object]) -> dict[str, str]:
    """`choose_source_aliases`, given the source and the group of each image."""
    source_groups = set(zip(sources, groups, strict=True))
    return choose_source_aliases(Counter(sources), Counter(source for source, _ in source_groups))


def describe_source_confounding(counts: Mapping[str, Mapping[str, int]]) -> list[str]:
    """A warning for each label that the source nearly determines. `counts` is {source: {label: image count}}."""
    import pandas as pd  # `cxr models` imports this module

    table = pd.DataFrame(list(counts.values()), index=list(counts)).fillna(0)
    warnings = []
    for label in sorted(table.columns):
        other_counts = table.sum(axis=1) - table[label]
        own, other = table[label] / table[label].sum(), other_counts / other_counts.sum()
        sources = table.index[own > other]
        own_fraction, other_fraction = own[sources].sum(), other[sources].sum()
        if own_fraction - other_fraction >= _MIN_CONFOUNDING_GAP:
            names = " and ".join(sources) if len(sources) <= _MAX_NAMED_SOURCES else f"{len(sources)} sources"
            warnings.append(
                f"Class and source are confounded: {own_fraction:.0%} of the images labelled {label!r} come from"
                f" {names}, against {other_fraction:.0%} of the others. A model can score well by learning the source."
            )
    return warnings


def find_mixed_label_sources(sources: np.ndarray, labels: np.ndarray) -> list[str]:
    """The sources in which normal and abnormal are each at least a tenth, so that the source does not predict them."""
    is_known = labels != ""
    counts = Counter(zip(sources[is_known].tolist(), (labels[is_known] == NORMAL).tolist(), strict=True))
    class_sizes = {source: (counts[source, True], counts[source, False]) for source in sorted(set(sources.tolist()))}
    return [source for source, sizes in class_sizes.items() if min(sizes) >= max(MIN_CLASS_SIZE, sum(sizes) / 10)]
