"""A seeded group split, stratified by source, label and finding, that keeps any provided splits.

scikit-learn's `StratifiedGroupKFold` has neither unequal fractions nor provided splits, and would change stored splits.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from .config import SplitConfig
from .examples import EXTERNAL, FINDING_PREFIX, SPLITS, TEST, TRAIN, VALIDATION, Example

MIN_VALIDATION_SIZE = 50  # a provided split is extended if it is under this and under half of `validation_share`
MAX_LISTED_SOURCES = 20

type Groups = Mapping[int, Sequence[Example]]


def assign_splits(
    examples: Sequence[Example], groups: Sequence[int], config: SplitConfig, keep_small_validation: bool = False
) -> tuple[list[str], list[str]]:
    """Each example's split, and warnings. The split is "" for an example that would leak into a held-out split.

    Raises:
        ValueError: If there are fewer than two labels, or train or validation would lack one.
    """
    rng = np.random.default_rng(config.split_seed)
    if config.folds:
        splits = _split_fold(examples, groups, config, rng)
        return splits, _validate_labels(examples, groups, splits)
    splits, warnings = _split_holdout(examples, groups, config, rng, keep_small_validation)
    return splits, warnings + _validate_labels(examples, groups, splits)


def hold_out_source(examples: Sequence[Example], name: str) -> list[Example]:
    """Move the examples of the source `name`, in any letter case, to the external split. "" moves none.

    Raises:
        ValueError: Unless `name` is one of two or more sources.
    """
    if not name:
        return list(examples)
    sources = sorted({example.source for example in examples})
    held_out = {source for source in sources if source.casefold() == name.strip().casefold()}
    if not 0 < len(held_out) < len(sources):
        choices = ", ".join(sources[:MAX_LISTED_SOURCES])
        raise ValueError(f"hold_out_source must be one of two or more sources of the data ({choices}), got {name!r}")
    return [replace(example, split=EXTERNAL) if example.source in held_out else example for example in examples]


def _collect_groups(examples: Iterable[Example], groups: Iterable[int]) -> Groups:
    members = defaultdict(list)
    for example, group in zip(examples, groups, strict=True):
        members[group].append(example)
    return members


def _split_fold(
    examples: Sequence[Example], groups: Sequence[int], config: SplitConfig, rng: np.random.Generator
) -> list[str]:
    members = _collect_groups(examples, groups)
    if len(members) < config.folds:
        raise ValueError(f"folds must be at most the number of groups, {len(members)}, got {config.folds}")
    folds = _stratify(members, {str(fold + 1): 1 / config.folds for fold in range(config.folds)}, rng)
    development = {group: members[group] for group in members if folds[group] != str(config.fold)}
    assigned = _stratify(development, {TRAIN: 1 - config.validation_share, VALIDATION: config.validation_share}, rng)
    _fill_missing_labels(members, assigned, development, (TRAIN, VALIDATION))
    return [assigned.get(group, TEST) for group in groups]


def _split_holdout(
    examples: Sequence[Example],
    groups: Sequence[int],
    config: SplitConfig,
    rng: np.random.Generator,
    keep_small_validation: bool,
) -> tuple[list[str], list[str]]:
    warnings, assigned = [], {}
    for group, group_examples in _collect_groups(examples, groups).items():
        if provided := {example.split for example in group_examples} - {""}:
            assigned[group] = max(provided, key=SPLITS.index)  # the split that is furthest from training
    is_kept = [
        assigned.get(group, TRAIN) in (example.split, TRAIN) for example, group in zip(examples, groups, strict=True)
    ]
    if leak_count := is_kept.count(False):
        warnings.append(
            f"The provided splits leak: {leak_count:,} images share a patient or a near-duplicate with a held-out"
            " split. They were skipped, and the held-out split is unchanged."
        )
    members = _collect_groups(compress(examples, is_kept), compress(groups, is_kept))
    unassigned = {group: members[group] for group in members if group not in assigned}
    train = {group: members[group] for group, split in assigned.items() if split == TRAIN}

    train_size = sum(map(len, train.values()))
    validation_size = sum(len(members[group]) for group, split in assigned.items() if split == VALIDATION)
    target_size = config.validation_share * (validation_size + train_size)
    is_too_small = validation_size < min(MIN_VALIDATION_SIZE, target_size / 2)
    if validation_size and keep_small_validation:
        is_too_small = False
    if is_too_small:
        fraction = (target_size - validation_size) / train_size
        assigned |= _stratify(train, {TRAIN: 1 - fraction, VALIDATION: fraction}, rng)

    fractions = {TRAIN: 1 - config.validation_share - config.test_share, VALIDATION: config.validation_share}
    if config.test_share:
        fractions[TEST] = config.test_share
    assigned |= _stratify(unassigned, fractions, rng)
    _fill_missing_labels(members, assigned, unassigned, tuple(fractions))
    _fill_missing_labels(members, assigned, [*unassigned, *train], (TRAIN, VALIDATION))
    if moved_count := sum(len(train[group]) for group in train if assigned[group] == VALIDATION):
        cause = f"had only {validation_size} images" if is_too_small else "lacked a label or a finding"
        cause = cause if validation_size else "was missing"
        warnings.append(f"The provided validation split {cause}, so {moved_count:,} images were moved from train.")
    return [assigned[group] if keep else "" for group, keep in zip(groups, is_kept, strict=True)], warnings


def _stratify(members: Groups, fractions: Mapping[str, float], rng: np.random.Generator) -> dict[int, str]:
    """Assign each group, largest first, to the split with the largest deficit in the group's strata."""
    deficits: dict[str, dict[object, float]] = {split: defaultdict(float) for split in fractions}
    assigned = {}
    for group in sorted(rng.permutation(list(members)).tolist(), key=lambda group: -len(members[group])):
        # A label is also a stratum on its own, or sources with one or two images would all go to train.
        strata = Counter(
            key
            for example in members[group]
            for key in (example.label, (example.source, example.label), *_list_positive_findings(example))
        )
        scores = dict.fromkeys(fractions, 0.0)
        for split, fraction in fractions.items():
            for stratum, count in strata.items():
                deficits[split][stratum] += fraction * count
                scores[split] += count * deficits[split][stratum]
        assigned[group] = max(scores, key=scores.__getitem__)
        for stratum, count in strata.items():
            deficits[assigned[group]][stratum] -= count
    return assigned


def _list_positive_findings(example: Example) -> list[str]:
    return [FINDING_PREFIX + name for name, target in example.findings.items() if target]


def _fill_missing_labels(
    members: Groups, assigned: dict[int, str], movable_groups: Iterable[int], splits: Sequence[str]
) -> None:
    """Give each split every finding, and then every label: a label that is missing stops the run."""
    groups = sorted(movable_groups, key=lambda group: len(members[group]))
    labels = {group: {example.label for example in members[group]} - {""} for group in assigned}
    findings = {group: set(chain.from_iterable(map(_list_positive_findings, members[group]))) for group in assigned}
    if any(findings.values()):
        _move_groups({group: labels[group] | findings[group] for group in assigned}, assigned, groups, splits)
    _move_groups(labels, assigned, groups, splits)


def _move_groups(
    labels: Mapping[int, set[str]], assigned: dict[int, str], groups: Sequence[int], splits: Sequence[str]
) -> None:
    """Move to each split the first of `groups` with a label that it lacks. Earlier `splits` take precedence."""
    group_counts = Counter((assigned[group], label) for group in assigned for label in labels[group])

    def is_redundant(group: int) -> bool:
        return all(group_counts[assigned[group], label] > 1 for label in labels[group])

    for rank, split in enumerate(splits):
        for label in sorted({label for group in groups for label in labels[group]}):
            if group_counts[split, label]:
                continue
            candidates = [group for group in groups if label in labels[group]]
            in_later_splits = [group for group in candidates if assigned[group] not in splits[:rank]]
            moved = next(chain(filter(is_redundant, candidates), in_later_splits), None)
            if moved is not None:
                group_counts.subtract((assigned[moved], name) for name in labels[moved])
                group_counts.update((split, name) for name in labels[moved])
                assigned[moved] = split


def _validate_labels(examples: Sequence[Example], groups: Sequence[int], splits: Sequence[str]) -> list[str]:
    """Raise ValueError if the splits cannot be trained on. Return warnings about the labels of the test split."""
    labels_by_split = defaultdict(set)
    for example, split in zip(examples, splits, strict=True):
        labels_by_split[split].add(example.label)
    labels = {example.label for example in examples if example.split in ("", TRAIN, VALIDATION)} - {""}
    for label in sorted(labels):
        if incomplete := [split for split in (TRAIN, VALIDATION) if label not in labels_by_split[split]]:
            indices = [index for index, example in enumerate(examples) if example.label == label]
            raise ValueError(
                f"every label must be in both train and validation, and {incomplete[0]} has no {label!r}. That label"
                f" has {len(indices):,} image(s), such as {examples[indices[0]].id}, in"
                f" {len({groups[index] for index in indices}):,} group(s) of one patient or of near-duplicates. Check"
                " its spelling, add patients or remove it. If distinct images were grouped, raise --copy-similarity."
            )
    if len(labels) < 2:
        has_findings = any(example.findings for example in examples)
        hint = ". Mark the images without findings as No Finding, and the others by finding." if has_findings else ""
        raise ValueError(f"training needs two or more labels, got {sorted(labels)}{hint}")
    test_labels = labels_by_split[TEST] - {""}
    if not test_labels:
        return []
    return [
        *(f"The test split has no image labelled {label!r}." for label in sorted(labels - test_labels)),
        *(f"The test split has the label {label!r}, which train lacks." for label in sorted(test_labels - labels)),
    ]
