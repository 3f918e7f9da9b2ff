"""The Compare tab: every model's prediction for one image, side by side."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import gradio as gr

from ..inference.prediction import PredictionResult
from ..models.labels import ABNORMAL, NORMAL, get_display_name
from .components import FIRST_USE_NOTE, escape_html, format_positive_findings, render_card, render_paragraph
from .errors import report_error
from .inputs import DecodedImage, ImageInput, PendingHtml, ServedModels, SharedImage
from .prediction_card import get_accent_class, render_classes, render_coarse_label, render_rejection
from .viewer import create_viewer_image, render_map_controls, render_viewer

_MAX_FINDINGS = 3  # named on a card
_MAX_IMAGE_SIDE = 512
_QUEUED_HTML = '<progress></progress><p class="cxr-caption">Predicting</p>'
_PREPARING_HTML = '<progress></progress><p class="cxr-caption">Preparing the model for its first use</p>'


def build_compare_tab(tab: gr.Tab, shared_image: SharedImage, models: ServedModels) -> None:
    with gr.Row(equal_height=True):
        with gr.Column(scale=1, min_width=300):
            image_input = ImageInput(tab, shared_image, "compare-upload")
        with gr.Column(scale=3, min_width=300):
            checkboxes = gr.CheckboxGroup(models.names, value=models.names, label="Models", info=FIRST_USE_NOTE)

    def stream_selected(image: DecodedImage, selected_names: list[str]) -> Iterator[str]:
        return stream_comparison(image, [name for name in models.names if name in selected_names])

    placeholder = "Drop one here or in Predict, to compare the models' predictions and heat maps."
    image_input.add_view(stream_selected, [checkboxes], "comparison", placeholder)


def stream_comparison(image: DecodedImage, names: Sequence[str]) -> Iterator[str]:
    """The models that are ready do not wait for those that are being prepared."""
    results = {name: image.results[name] for name in names if name in image.results}
    bodies = {name: _render_result(results[name]) if name in results else _QUEUED_HTML for name in names}
    for name in (name for name in names if name not in results):
        if not image.is_requested(name):
            yield _render_comparison(image.name, bodies, results, is_complete=False)
        try:
            if result := image.poll_prediction(name):
                bodies[name], results[name] = _render_result(result), result
            else:
                bodies[name] = _PREPARING_HTML
        except Exception as error:  # the other models still run
            bodies[name] = f"<h3>Failed</h3>{render_paragraph(report_error(error))}"
    is_complete = _PREPARING_HTML not in bodies.values()
    html = _render_comparison(image.name, bodies, results, is_complete)
    yield html if is_complete else PendingHtml(html)


def collect_votes(results: Mapping[str, PredictionResult]) -> dict[str, str]:
    """The vote of each model in the largest comparable group.

    Models with a negative label vote `NORMAL` or `ABNORMAL`, whatever their other labels. Any other model votes for
    its predicted label, and is comparable only to those with the same label set.
    """
    votes_by_group: dict[frozenset[str], dict[str, str]] = {}
    for name, result in results.items():
        if (vote := result.prediction["label"]) is None:
            continue
        choices = frozenset(_get_labels(result))
        if result.decision_rule and (negative_label := result.decision_rule.negative_label):
            vote, choices = NORMAL if vote == negative_label else ABNORMAL, frozenset((NORMAL, ABNORMAL))
        votes_by_group.setdefault(choices, {})[name] = vote
    return max(votes_by_group.values(), key=len, default={})


def collect_class_votes(votes: Mapping[str, str], results: Mapping[str, PredictionResult]) -> dict[str, str]:
    """The predicted label of each model that votes `ABNORMAL`, unless another of them could not have predicted it."""
    labels = _collect_abnormal_labels(votes, results)
    return {
        name: label for name, label in labels.items() if all(label in _get_labels(results[peer]) for peer in labels)
    }


def _collect_abnormal_labels(votes: Mapping[str, str], results: Mapping[str, PredictionResult]) -> dict[str, str]:
    """Omits the models that have no more specific label than `ABNORMAL`."""
    labels = {name: results[name].prediction["label"] for name, vote in votes.items() if vote == ABNORMAL}
    return {name: label for name, label in labels.items() if label and label != ABNORMAL}


def _get_labels(result: PredictionResult) -> list[str]:
    return list(result.prediction["probabilities"] or {})


def find_minority(votes: Mapping[str, str]) -> set[str]:
    """The models outside the majority, or all of them if no label has a majority."""
    counts = Counter(votes.values())
    return {name for name, label in votes.items() if 2 * counts[label] <= len(votes)}


def _render_result(result: PredictionResult) -> str:
    """Empty for an image without a prediction, whose reason `_render_comparison` gives."""
    prediction = result.prediction
    if (rule := result.decision_rule) is None:
        return ""
    image = create_viewer_image(result, _MAX_IMAGE_SIDE)
    html = render_viewer(image, has_controls=False, note=f"Heat map: {image.maps[0].title}")
    html += render_coarse_label(prediction, rule, result.input_warning, "h3")
    html += render_classes(prediction, rule, result.input_warning)
    if rule.findings:
        findings = format_positive_findings(prediction, rule)
        suffix = f" and {len(findings) - _MAX_FINDINGS} more" if len(findings) > _MAX_FINDINGS else ""
        html += render_paragraph(f"Findings: {', '.join(findings[:_MAX_FINDINGS]) or 'none'}{suffix}.", "cxr-scope")
    return html


def _render_comparison(
    file_name: str, bodies: Mapping[str, str], results: Mapping[str, PredictionResult], is_complete: bool
) -> str:
    """`bodies` has the HTML of every selected model's card, and `results` the models that have run."""
    rejections = {name: result.prediction for name, result in results.items() if result.prediction["reason"]}
    if rejections and len(rejections) == len(bodies):
        return render_rejection(next(iter(rejections.values())), file_name)
    votes = collect_votes(results)
    minority = find_minority(votes) if is_complete else set()
    class_minority = find_minority(collect_class_votes(votes, results)) if is_complete else set()
    cards = []
    for name in (name for name in bodies if name not in rejections):
        badge = css_class = ""
        if name in results and (rule := results[name].decision_rule):
            css_class = get_accent_class(results[name].prediction, rule)
        if name in minority:
            badge = '<span class="cxr-badge cxr-badge-alert">Disagrees</span>'
        elif name in class_minority:
            badge = '<span class="cxr-badge">Different class</span>'
        elif name in results and name not in votes:
            badge = '<span class="cxr-badge">Other labels</span>'
        header = f"<header><b>{escape_html(name)}</b>{badge}</header>"
        cards.append(render_card(header + bodies[name], css_class=css_class))
    title, message = "Comparing", f"{len(results)} of {len(bodies)} models have finished."
    if is_complete:
        title, message = describe_agreement(votes, results)
    text = f"{render_paragraph(file_name, 'cxr-caption')}<h2>{escape_html(title)}</h2>{render_paragraph(message)}"
    for reason in dict.fromkeys(prediction["reason"] for prediction in rejections.values()):
        names = ", ".join(name for name in rejections if rejections[name]["reason"] == reason)
        text += render_paragraph(f"No prediction from {names}. {reason}", "cxr-warning")
    controls = f'<div class="cxr-controls">{render_map_controls()}</div>' if votes else ""
    summary = render_card(f"<div>{text}</div>{controls}", css_class="cxr-summary")
    return f'{summary}<div class="cxr-models">{"".join(cards)}</div>'


def describe_agreement(votes: Mapping[str, str], results: Mapping[str, PredictionResult]) -> tuple[str, str]:
    """A title and a message: first on the votes, and then on the class."""
    if len(votes) < 2:
        return "Nothing to compare", "A comparison needs predictions from two models with comparable labels."
    vote, *other_votes = set(votes.values())
    if other_votes:
        return "The models disagree", _format_counts(votes)
    labels = _collect_abnormal_labels(votes, results)
    sentences = [f"By class: {_format_counts(labels)}"] if labels else []
    for label in dict.fromkeys(labels.values()):
        if names := [name for name in labels if label not in _get_labels(results[name])]:
            sentences.append(f"{get_display_name(label)} is not a class of {', '.join(names)}.")
    sentences.append("Models that were trained on the same data make correlated errors, so agreement is no proof.")
    return f"{len(votes)} models agree: {get_display_name(vote)}", " ".join(sentences)


def _format_counts(votes: Mapping[str, str]) -> str:
    counts = Counter(votes.values()).most_common()
    return ", ".join(f"{count} for {get_display_name(label)}" for label, count in counts) + "."
