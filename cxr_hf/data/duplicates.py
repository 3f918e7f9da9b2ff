"""Groups the images that must share a split: those of one patient, and near-duplicates."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from .examples import Example

_DCT_SIZE = 64
_BLOCK_SIZE = 2048  # descriptors compared at a time
_MAX_IMAGES_OF_DOMINANT_PATIENT = 5  # a PatientID on more images, and on most of them, is a placeholder

# All chests share the low frequencies, and codecs change the high ones. Ribs and vessels lie in between.
_FREQUENCY = np.hypot(*np.mgrid[:_DCT_SIZE, :_DCT_SIZE])
_BAND = (_FREQUENCY >= 6) & (_FREQUENCY < 26)
_WEIGHTS = _FREQUENCY[_BAND] ** 1.5  # whitens the spectrum, which falls at about this rate
DESCRIPTOR_LENGTH = len(_WEIGHTS)
# Flipping an axis negates the coefficients whose frequency along it is odd.
# 0: even along both axes; 1: odd horizontally; 2: odd vertically; 3: odd along both.
_PARITY = np.dot([2, 1], np.array(np.nonzero(_BAND)) % 2)
_PARITY_INDICES = [np.flatnonzero(parity == _PARITY) for parity in range(4)]

# Digests of an image's file, decoded pixels and DICOM PatientID (empty without one), and its DCT descriptor.
FINGERPRINT_DTYPE = np.dtype(
    [("file", "S16"), ("pixels", "S16"), ("patient", "S16"), ("descriptor", "<f2", DESCRIPTOR_LENGTH)]
)


@dataclass(frozen=True)
class Grouping:
    """A group index for each example, numbered from 0 in order of first appearance.

    Attributes:
        is_known: Whether each example's patient is known.
        description: A sentence on how the patients were identified.
    """

    groups: np.ndarray
    is_known: np.ndarray
    description: str
    warnings: list[str]


def compute_descriptor(image: np.ndarray) -> np.ndarray:
    """The middle DCT frequencies as a unit vector, or zeros for a constant image."""
    spectrum = cv2.dct(cv2.resize(image, (_DCT_SIZE, _DCT_SIZE), interpolation=cv2.INTER_AREA))[_BAND] * _WEIGHTS
    norm = np.linalg.norm(spectrum)
    return (spectrum / norm if norm > 0.01 else np.zeros_like(spectrum)).astype(np.float16)


def compute_similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(len(first), len(second)): the cosine similarity of each pair of descriptors, maximized over the four flips."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    even, odd_x, odd_y, odd_both = (first.take(indices, 1) @ second.take(indices, 1).T for indices in _PARITY_INDICES)
    # even + max(|odd_x + odd_y| + odd_both, |odd_x - odd_y| - odd_both), in place: allocation would dominate the time.
    both_or_neither = odd_x + odd_y
    one_axis = np.subtract(odd_x, odd_y, out=odd_x)
    np.add(np.abs(both_or_neither, out=both_or_neither), odd_both, out=both_or_neither)
    np.subtract(np.abs(one_axis, out=one_axis), odd_both, out=one_axis)
    return np.add(even, np.maximum(both_or_neither, one_axis, out=one_axis), out=even)


def iterate_similarity_blocks(descriptors: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """The upper triangle of the similarity matrix, as (first row, first column, block)."""
    for top in range(0, len(descriptors), _BLOCK_SIZE):
        rows = descriptors[top : top + _BLOCK_SIZE]
        for left in range(top, len(descriptors), _BLOCK_SIZE):
            yield top, left, compute_similarities(rows, descriptors[left : left + _BLOCK_SIZE])


def cluster_duplicates(descriptors: np.ndarray, min_similarity: float) -> np.ndarray:
    """The connected component of each image in the graph of near-duplicates."""
    clusters = np.arange(len(descriptors))
    for top, left, block in iterate_similarity_blocks(descriptors):
        is_duplicate = block >= min_similarity
        if is_duplicate.any():
            rows, columns = np.nonzero(is_duplicate)
            clusters = _merge_pairs(clusters, rows + top, columns + left)
    return clusters


def find_duplicate_clusters(fingerprints: np.ndarray, min_similarity: float) -> np.ndarray:
    """A cluster index for each image. A `min_similarity` of 1 joins only images with identical pixels."""
    clusters = np.arange(len(fingerprints))
    if min_similarity < 1:
        clusters = cluster_duplicates(fingerprints["descriptor"], min_similarity)
    return _merge_equal_keys(clusters, fingerprints["pixels"].tolist())


def find_patients(
    examples: Sequence[Example], patient_digests: Sequence[bytes] | None = None, patients_from: str = ""
) -> Grouping:
    """Group by `Example.patient` and by DICOM PatientID. An example with neither has a group of its own."""
    digests, warnings = patient_digests or [b""] * len(examples), []
    digest_counts = Counter(filter(None, digests))
    for placeholder, count in digest_counts.most_common(1):
        if count > max(digest_counts.total() / 2, _MAX_IMAGES_OF_DOMINANT_PATIENT):
            digests = [b"" if digest == placeholder else digest for digest in digests]
            warnings.append(f"{count:,} DICOM files share one PatientID, which was ignored as a placeholder.")

    patients = [example.patient for example in examples]
    is_known = np.array([bool(patient or digest) for patient, digest in zip(patients, digests, strict=True)], bool)
    origins = [origin for origin, ids in ((patients_from, patients), ("the DICOM PatientID", digests)) if any(ids)]
    description = f"Patients were identified by {' and by '.join(origins)}"
    if not origins:
        description = "Patients could not be identified, so one patient's images may be in two splits"
    elif not is_known.all():
        description += f", except in {(~is_known).sum():,} of {len(examples):,} images, which may leak across splits"
    groups = _merge_equal_keys(_merge_equal_keys(np.arange(len(examples)), patients), digests)
    return Grouping(groups, is_known, f"{description}.", warnings)


def find_groups(
    examples: Sequence[Example], fingerprints: np.ndarray, patients_from: str, min_similarity: float
) -> Grouping:
    """`find_patients`, merged with the clusters of near-duplicates."""
    patients = find_patients(examples, fingerprints["patient"].tolist(), patients_from)
    clusters, warnings = find_duplicate_clusters(fingerprints, min_similarity), list(patients.warnings)
    if duplicate_count := int((np.bincount(clusters)[clusters] > 1).sum()):
        warnings.append(f"{duplicate_count:,} images are duplicates or near-duplicates. Each cluster is in one split.")
    if conflict_count := len(find_label_conflicts(examples, clusters.tolist())):
        warnings.append(f"{conflict_count:,} images have a near-duplicate with another label. Check their labels.")
    return replace(patients, groups=_merge_equal_keys(clusters, (patients.groups + 1).tolist()), warnings=warnings)


def find_label_conflicts(examples: Sequence[Example], keys: Sequence[Hashable]) -> dict[int, int]:
    """{index: the index of an example with an equal key and another label}. An unknown label conflicts with none."""
    labelled = [(index, key) for index, key in enumerate(keys) if examples[index].label]
    first_indices: dict[Hashable, dict[str, int]] = defaultdict(dict)
    for index, key in labelled:
        first_indices[key].setdefault(examples[index].label, index)
    return {
        index: next(other for label, other in first_indices[key].items() if label != examples[index].label)
        for index, key in labelled
        if len(first_indices[key]) > 1
    }


def _merge_pairs(clusters: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge the clusters of each pair of members, and renumber them from 0 in order of first appearance."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and the app starts without it

    edges = coo_array((np.ones(len(first), bool), (clusters[first], clusters[second])), shape=(len(clusters),) * 2)
    return csgraph.connected_components(edges, directed=False)[1][clusters]


def _merge_equal_keys(clusters: np.ndarray, keys: Iterable[Hashable]) -> np.ndarray:
    """Merge the clusters of members with equal keys. An empty or zero key merges nothing."""
    first_indices: dict[Hashable, int] = {}
    partners = [first_indices.setdefault(key, index) if key else index for index, key in enumerate(keys)]
    return _merge_pairs(clusters, np.arange(len(clusters)), np.array(partners, dtype=int))
