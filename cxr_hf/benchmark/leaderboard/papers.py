"""The papers behind the bundled architectures: their citations, published figures and test images."""

from dataclasses import dataclass

from ...utils.tables import Quantity


@dataclass(frozen=True)
class Paper:
    """`accuracy` is over three classes, on the images that `test_set` describes."""

    name: str
    short_citation: str
    citation: str
    url: str
    accuracy: float
    test_set: str


MLES_NET = Paper(
    name="MLES-Net",
    short_citation="Wang et al. 2022",
    citation="Wang W, Jiang Y, Wang X, Zhang P, Li J. Detecting COVID-19 patients via MLES-Net deep learning models"
    " from X-Ray images. BMC Medical Imaging, 2022.",
    url="https://doi.org/10.1186/s12880-022-00861-y",
    accuracy=0.9527,
    test_set="624 of Kermany and 102 of Cohen",
)
MHSA_RESNET = Paper(
    name="MHSA-ResNet",
    short_citation="Electronics 2022",
    citation="Detection of COVID-19 Cases Based on Deep Learning with X-ray Images. Electronics 11(21), 3511, 2022.",
    url="https://doi.org/10.3390/electronics11213511",
    accuracy=0.9552,
    test_set="763 of mixed origin",
)
FUSION = Paper(
    name="DenseNet-VGG fusion",
    short_citation="Kong and Cheng 2022",
    citation="Kong L, Cheng J. Classification and detection of COVID-19 X-Ray images based on DenseNet and VGG16"
    " feature fusion. Biomedical Signal Processing and Control, 2022.",
    url="https://www.ncbi.nlm.nih.gov/pmc/articles/PMC9080057/",
    accuracy=0.973,
    test_set="Five folds of 6,518 of Kermany and Cohen",
)
PAPERS = {"cxr-mles-net": MLES_NET, "cxr-mhsa-resnet": MHSA_RESNET, "cxr-densenet-vgg-fusion": FUSION}  # by model_type

# The only published figures on images that the bundled models hold out. MLES-Net's Table 5 gives a recall of 85.47%
# on 234 normal images and of 99.49% on 390 with pneumonia, the class sizes of Kermany's official test split.
SHARED_SOURCE, SHARED_IMAGE_COUNT = "kermany", 234 + 390
SHARED_MODEL_TITLE = f"MLES-Net56-GAPFC, published ({MLES_NET.short_citation})"
SHARED_METRICS = {"accuracy": (200 + 388) / (234 + 390), "recall_normal": 200 / 234, "recall_pneumonia": 388 / 390}


def compare_with_published(accuracy: Quantity, published: float) -> str:
    """The difference is not significant if `published` lies inside the confidence interval of `accuracy`."""
    if accuracy.high is not None and accuracy.high < published:
        return "lower"
    return "higher" if accuracy.low is not None and accuracy.low > published else "not significant"
