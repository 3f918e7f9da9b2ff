"""The original downloads of the training dataset: their addresses, their published layouts, and a search for them."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from PIL.Image import Resampling

_COHEN_COLUMNS = {"patientid", "finding", "view", "modality", "filename"}


@dataclass(frozen=True)
class Download:
    """A published dataset. File names alone are ambiguous: masks and other datasets reuse them.

    Attributes:
        directory_pattern: A regular expression for the end of the path of a directory that holds its images.
        example_path: One of its files, for messages.
        is_root: Whether the directory above that match belongs to this dataset.
        resampling, jpeg_quality: The settings that its images were stored with. The bundled predictions depend on them.
    """

    url: str
    directory_pattern: str
    example_path: str
    is_root: Callable[[Path], bool] = lambda root: True
    resampling: Resampling = Resampling.BICUBIC
    jpeg_quality: int = 90
    note: str = ""

    def has_directory(self, directory: Path) -> bool:
        match = re.fullmatch(f"(.*/)(?:{self.directory_pattern})", directory.as_posix())
        return match is not None and self.is_root(Path(match[1]))


def is_cohen_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return set(re.findall(r"\w+", file.readline().decode("ascii", "ignore"))) >= _COHEN_COLUMNS


_RADIOGRAPHY = Download(
    "https://www.kaggle.com/datasets/tawsifurrahman/covid19-radiography-database",
    r"(COVID|Normal|Lung_Opacity)(/images)?",
    "COVID-19_Radiography_Dataset/COVID/images/COVID-2686.png",
    # Other datasets also have a Normal/Normal-1.png.
    is_root=lambda root: (root / "COVID").is_dir() or (root / "Lung_Opacity").is_dir(),
)
# By the manifest's `source`.
DOWNLOADS = {
    "nih": Download(
        "https://nihcc.app.box.com/v/ChestXray-NIHCC",
        r"images[-_\d]*",
        "images/00000001_000.png",
        resampling=Resampling.BILINEAR,
    ),
    "rsna": _RADIOGRAPHY,
    "kermany": Download(
        "https://www.kaggle.com/datasets/paultimothymooney/chest-xray-pneumonia",
        r"(train|val|test)/(NORMAL|PNEUMONIA)",
        "chest_xray/test/NORMAL/IM-0001-0001.jpeg",
        jpeg_quality=75,
    ),
    "cohen": Download(
        "https://github.com/ieee8023/covid-chestxray-dataset",
        "images",
        "images/000001.jpg",
        is_root=lambda root: is_cohen_table(root / "metadata.csv"),
        note="Keep metadata.csv beside images/. One image was deleted upstream; in a clone, restore it with"
        " `git checkout 8617189~1 -- images/ciaa199.pdf-001-c.png`.",
    ),
    "tbx11k": Download("https://mmcheng.net/tb/", "imgs/tb", "TBX11K/imgs/tb/tb0005.png"),
    "shenzhen": Download(
        "https://data.lhncbc.nlm.nih.gov/public/Tuberculosis-Chest-X-ray-Datasets/Shenzhen-Hospital-CXR-Set/index.html",
        "CXR_png",
        "CXR_png/CHNCXR_0001_0.png",
        resampling=Resampling.LANCZOS,
    ),
    "bimcv": _RADIOGRAPHY,
    "hannover": Download("https://github.com/ml-workgroup/covid-19-image-repository", "png", "png/006f3a8a.png"),
    "actualmed": Download("https://github.com/agchung/Actualmed-COVID-chestxray-dataset", "images", "images/CR.*.png"),
}
MASK_DOWNLOAD = Download(
    "https://github.com/v7labs/covid-19-xray-dataset",
    "all-images-semantic-masks",
    "annotations/all-images-semantic-masks/1676192.png",
    resampling=Resampling.BOX,
)


@dataclass
class DownloadIndex:
    """The directories that have each download's layout, with the names of their files.

    Attributes:
        errors: One for each directory that could not be listed.
    """

    directories: dict[Download, dict[Path, frozenset[str]]] = field(default_factory=lambda: defaultdict(dict))
    errors: list[OSError] = field(default_factory=list)

    def get_paths(self, download: Download, file_name: str) -> list[Path]:
        """Every copy of a file. Kaggle's archive of Kermany's dataset, for one, contains its tree twice."""
        directories = self.directories.get(download, {})
        return [directory / file_name for directory, names in directories.items() if file_name in names]


def index_downloads(sources_directory: Path) -> DownloadIndex:
    """Search `sources_directory` at any depth, through symbolic links, except in hidden directories."""
    index, visited = DownloadIndex(), set()
    downloads = {*DOWNLOADS.values(), MASK_DOWNLOAD}
    walk = sources_directory.absolute().walk(on_error=index.errors.append, follow_symlinks=True)
    for directory, subdirectories, file_names in walk:
        real_directory = directory.resolve()
        is_visited = real_directory in visited
        subdirectories[:] = [] if is_visited else sorted(name for name in subdirectories if not name.startswith("."))
        visited.add(real_directory)
        names = frozenset(file_names)
        for download in downloads:
            if download.has_directory(directory) or download.has_directory(real_directory):
                index.directories[download][real_directory] = names
    return index
