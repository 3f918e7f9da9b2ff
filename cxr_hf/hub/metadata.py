"""The publishable metadata of a model. Keys are selected by an allowlist, so that nothing else in a run is exposed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..benchmark.audits.summary import AuditSummary, read_audits
from ..benchmark.predictions import PredictionTable
from ..benchmark.records import read_records
from ..benchmark.subgroups import SUBGROUPS_NAME
from ..data.dataset import read_splits
from ..data.examples import NO_SOURCE, TRAIN
from ..data.sources import SOURCES, choose_source_aliases, describe_source_confounding
from ..utils.storage import CONFIG_NAME, PREDICTIONS_NAME, RESULTS_NAME, RUN_NAME, write_json
from ..utils.tables import Table
from ..utils.text import escape_control_characters
from ..zoo.registry import ZOO_DIRECTORY, read_model_json

CARD_NAME = "card.json"  # `name`, `repository` and, unless they are empty, `source_splits`, `audits` and `subgroups`
LICENSE = "cc-by-nc-4.0"  # of weights trained on the public sources alone
TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")

HYPERPARAMETERS = (
    *("recipe", "pretrained", "teacher", "steps", "epochs", "least_steps", "batch_size", "optimizer", "learning_rate"),
    *("weight_decay", "label_smoothing", "teacher_weight", "sampling", "augmentation", "min_image_size"),
    *("cached_epochs", "sensitivity", "seed"),
)
_RUN_KEYS = ("format_version", "model_type", "trainable", "start", *HYPERPARAMETERS)
_LINEAGE_KEYS = ("recipe", "epochs", "steps", "pretrained", "start", "teacher", "public_sources", "has_other_data")
_RUN_SECTION_KEYS = {
    "data": ("counts", "warnings", "grouping", "credits"),
    "outcome": (
        *("steps", "kept_step", "trained_parameters", "frozen_parameters"),
        *("trained_modules", "frozen_modules", "device", "processes"),
    ),
}
_RESULT_KEYS = ("format_version", "overall", "by_split", "by_source")
_TIMM_PATH_ARGUMENTS = ("cache_dir", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay")


@dataclass(frozen=True)
class ModelMetadata:
    """`run` and `results` are empty if their file is absent.

    Attributes:
        repository: The Hub id of a pushed model.
        source_splits: The evaluated splits of each source, if `results` has several splits.
        audits: A `summary` is empty unless the audit was run for publication.
        subgroups: By public source, then by attribute.
    """

    name: str
    repository: str | None
    config: dict[str, Any]
    run: dict[str, Any]
    results: dict[str, Any]
    source_splits: dict[str, list[str]] = field(default_factory=dict)
    audits: list[AuditSummary] = field(default_factory=list)
    subgroups: dict[str, Any] = field(default_factory=dict)

    @property
    def data(self) -> dict[str, Any]:
        return self.run.get("data", {})

    @property
    def counts(self) -> dict[str, dict[str, dict[str, int]]]:
        """Image counts by split, source and label."""
        return self.data.get("counts", {})

    @property
    def by_source(self) -> dict[str, Any]:
        return self.results.get("by_source", {})

    @property
    def sources(self) -> list[str]:
        """The run's sources, then those used only for evaluation."""
        return list(dict.fromkeys(chain(*self.counts.values(), self.by_source)))

    @property
    def has_only_public_data(self) -> bool:
        """Whether the run has data, and all of it is from `SOURCES`."""
        run_sources = set(chain(*self.counts.values()))
        return bool(run_sources) and run_sources <= SOURCES.keys()

    @property
    def start_runs(self) -> list[dict[str, Any]]:
        """The `describe_lineage` of the initial checkpoint. Empty without one, or if it was not recorded."""
        return self.run.get("start_runs", [])

    def get_evaluated_splits(self, source: str) -> list[str]:
        """The splits of the images in `by_source[source]`. Empty if they were not recorded."""
        splits = list(self.results.get("by_split", {}))
        return splits if len(splits) == 1 else self.source_splits.get(source, [])


def read_metadata(directory: Path) -> ModelMetadata:
    """Read the allowlisted keys, and anonymize small sources. Raises ModelError for a corrupt file."""
    config = sanitize_config(read_model_json(directory, CONFIG_NAME))
    card, stored_run, results, subgroups = (
        read_model_json(directory, name) if (directory / name).exists() else {}
        for name in (CARD_NAME, RUN_NAME, RESULTS_NAME, SUBGROUPS_NAME)
    )
    run = _select_keys(stored_run, _RUN_KEYS)
    for section, keys in _RUN_SECTION_KEYS.items():
        if section in stored_run:
            run[section] = _select_keys(stored_run[section], keys)
    if start_runs := stored_run.get("start_runs"):
        run["start_runs"] = [_select_keys(each, _LINEAGE_KEYS) for each in start_runs]
    is_bundled = directory.parent == ZOO_DIRECTORY  # the name of any other directory may be private
    name = directory.name if is_bundled else card.get("name") or run.get("recipe") or config["model_type"]
    metadata = ModelMetadata(str(name), card.get("repository"), config, run, _select_keys(results, _RESULT_KEYS))
    metadata = replace(
        metadata,
        audits=read_audits(directory, public=True) or card.get("audits", []),
        subgroups=_select_keys(subgroups or card.get("subgroups", {}), SOURCES),
    )
    has_splits = len(results.get("by_split", {})) > 1
    has_private_sources = not metadata.by_source.keys() <= {*SOURCES, NO_SOURCE}
    # `results.json` groups by split and by source, but not by both, and counts no patients.
    needs_predictions = (has_splits or has_private_sources) and (directory / PREDICTIONS_NAME).exists()
    predictions = read_records(directory).group_by("source") if needs_predictions else {}
    if has_splits:
        source_splits = {source: list(table.group_by("split")) for source, table in predictions.items()}
        source_splits = source_splits or card.get("source_splits", {})
        metadata = replace(metadata, source_splits=_select_keys(source_splits, metadata.by_source))
    aliases = _choose_aliases(metadata, directory, predictions)
    return _rename_sources(metadata, aliases) if aliases else metadata


def write_metadata(metadata: ModelMetadata, directory: Path) -> None:
    """Write everything but the config, so that an exported model reproduces its card."""
    card = {"name": metadata.name, "repository": metadata.repository}
    optional_keys = {
        key: value for key in ("source_splits", "audits", "subgroups") if (value := getattr(metadata, key))
    }
    contents = {CARD_NAME: card | optional_keys, RUN_NAME: metadata.run, RESULTS_NAME: metadata.results}
    for name, content in contents.items():
        if content:
            write_json(directory / name, content)


def describe_lineage(directory: Path) -> list[dict[str, Any]]:
    """The publishable facts of each recorded run that led to a model, oldest first: a later run's `start_runs`.

    `steps` counts the steps in the kept weights. `epochs` is the scheduled number, or None if steps were scheduled.
    """
    metadata = read_metadata(directory)
    if not (run := metadata.run):
        return []
    outcome, sources = run.get("outcome", {}), set(chain(*metadata.counts.values()))
    description = {
        "recipe": run.get("recipe"),
        "epochs": None if run.get("steps") else run.get("epochs"),
        "steps": outcome.get("kept_step") or outcome.get("steps"),
        **{key: bool(run.get(key)) for key in ("pretrained", "start", "teacher")},
        "public_sources": [name for name in SOURCES if name in sources],
        "has_other_data": not metadata.has_only_public_data,
    }
    return [*metadata.start_runs, description]


def sanitize_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the keys that refer to local files or to third-party code. A loaded config has no unknown keys."""
    excluded = ("name_or_path", "auto_map", "custom_pipelines")
    sanitized = {key: value for key, value in config.items() if not key.startswith("_") and key not in excluded}
    if arguments := sanitized.get("backbone_arguments"):
        sanitized["backbone_arguments"] = {key: arguments[key] for key in arguments if key not in _TIMM_PATH_ARGUMENTS}
    return sanitized


def create_credit_table(credits: Iterable[Mapping[str, str]]) -> Table:
    rows = {credit["name"]: [credit["name"], credit["authors"], credit["terms"]] for credit in credits}
    return Table(["Dataset", "Authors", "Terms"], list(rows.values()))


def _select_keys(content: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: content[key] for key in keys if key in content}


def _choose_aliases(
    metadata: ModelMetadata, directory: Path, predictions: Mapping[str, PredictionTable]
) -> dict[str, str]:
    """`choose_source_aliases`. A source's groups are those in `splits.csv`, or else in `predictions`."""
    groups = defaultdict(set)
    for example in read_splits(directory):
        groups[example.source].add(example.patient)
    image_counts, group_counts = {}, {}
    for source in metadata.sources:
        run_count = sum(sum(split.get(source, {}).values()) for split in metadata.counts.values())
        evaluated_counts = [estimate["count"] for estimate in metadata.by_source.get(source, {}).values()]
        image_counts[source] = max([run_count, *evaluated_counts])
        if source_groups := groups.get(escape_control_characters(source)):  # as the file stores it
            group_counts[source] = len(source_groups)
        elif source in predictions:
            group_counts[source] = len(set(predictions[source].groups.tolist()))
    return choose_source_aliases(image_counts, group_counts)


def _rename_sources(metadata: ModelMetadata, aliases: Mapping[str, str]) -> ModelMetadata:
    def rename_keys(by_source: Mapping[str, Any]) -> dict[str, Any]:
        return {aliases.get(source, source): value for source, value in by_source.items()}

    metadata = replace(metadata, source_splits=rename_keys(metadata.source_splits))
    if metadata.by_source:
        metadata = replace(metadata, results=metadata.results | {"by_source": rename_keys(metadata.by_source)})
    if not metadata.data:
        return metadata
    # The stored warnings start with those of `describe_source_confounding`, which name sources and are regenerated.
    # In case a release stored others that do, any that contains a name is dropped; a short name would match by chance.
    confounding_count = len(describe_source_confounding(metadata.counts.get(TRAIN, {})))
    counts = {split: rename_keys(by_source) for split, by_source in metadata.counts.items()}
    warnings = describe_source_confounding(counts.get(TRAIN, {}))
    for warning in metadata.data.get("warnings", [])[confounding_count:]:
        if not any(len(source) > 2 and source in warning for source in aliases):
            warnings.append(warning)
    return replace(metadata, run=metadata.run | {"data": metadata.data | {"counts": counts, "warnings": warnings}})
