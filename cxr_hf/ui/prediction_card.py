"""One prediction as a card: the viewer, beside normal vs abnormal, the class, the findings and the model's scope."""

from ..inference.prediction import Prediction, rank_positive_findings
from ..models.labels import ABNORMAL, DecisionRule, get_display_name
from .components import (
    STATUS_TITLES,
    UNCERTAIN_BADGE,
    escape_html,
    format_finding,
    render_bar,
    render_card,
    render_message,
    render_paragraph,
    render_term,
)
from .viewer import ViewerImage, render_viewer

_CLASS_DEFINITION = (
    "Exactly one class is predicted. The probabilities of all the classes, normal included, sum to 100%."
)
_FINDING_DEFINITION = (
    "Each finding is scored on its own, and is reported from its own threshold: the mark on its bar. "
    "The one furthest over its threshold is first."
)


def render_prediction(
    prediction: Prediction,
    rule: DecisionRule | None,
    image: ViewerImage | None,
    model_name: str,
    input_warning: str | None = None,
    viewer_note: str = "",
) -> str:
    """For a prediction whose status is not `ok`, only its reason."""
    caption = f"{prediction['file']} · {model_name}"
    if prediction["status"] != "ok" or rule is None:
        return render_rejection(prediction, caption)
    headline = render_coarse_label(prediction, rule, input_warning) + _render_notes(prediction, rule, input_warning)
    sections = [
        f"<header>{render_paragraph(caption, 'cxr-caption')}{headline}</header>",
        render_classes(prediction, rule, input_warning),
        _render_findings(prediction, rule),
        render_paragraph(describe_scope(rule), "cxr-scope"),
    ]
    viewer = render_viewer(image, note=viewer_note) if image else ""
    body = f'{viewer}<div class="cxr-report">{"".join(sections)}</div>'
    return render_card(body, css_class=f"cxr-result {get_accent_class(prediction, rule)}")


def render_rejection(prediction: Prediction, caption: str) -> str:
    return render_message(STATUS_TITLES[prediction["status"]], prediction["reason"] or "", caption, icon="alert")


def get_accent_class(prediction: Prediction, rule: DecisionRule) -> str:
    """The CSS class that colors a prediction."""
    if rule.negative_label is None:
        return ""
    return "cxr-negative" if prediction["label"] == rule.negative_label else "cxr-positive"


def _get_coarse_label(prediction: Prediction, rule: DecisionRule) -> tuple[str, float]:
    """The negative label or `ABNORMAL`, with its probability. For a model without the former, the predicted label."""
    label, probabilities = prediction["label"], prediction["probabilities"]
    assert label is not None and probabilities is not None
    if rule.negative_label in (None, label):
        return label, probabilities[label]
    return ABNORMAL, 1 - probabilities[rule.negative_label or ""]


def _is_coarse_label_uncertain(prediction: Prediction, rule: DecisionRule, input_warning: str | None) -> bool:
    """False if only the class of an abnormal image is uncertain."""
    coarse_label, probability = _get_coarse_label(prediction, rule)
    is_confident = probability >= rule.confidence_threshold and not input_warning
    return prediction["uncertain"] and not (coarse_label != prediction["label"] and is_confident)


def render_coarse_label(prediction: Prediction, rule: DecisionRule, input_warning: str | None, tag: str = "h2") -> str:
    """A heading and, for a model with a negative label, one bar of normal against abnormal."""
    coarse_label, probability = _get_coarse_label(prediction, rule)
    badge = f" {UNCERTAIN_BADGE}" if _is_coarse_label_uncertain(prediction, rule, input_warning) else ""
    html = f'<{tag} class="cxr-coarse-label">{escape_html(get_display_name(coarse_label))}{badge}</{tag}>'
    if rule.negative_label is None:
        return html
    negative_probability = probability if coarse_label == rule.negative_label else 1 - probability
    parts = {rule.negative_label: negative_probability, ABNORMAL: 1 - negative_probability}
    legend = "".join(f"<span>{escape_html(get_display_name(name))} <b>{parts[name]:.1%}</b></span>" for name in parts)
    return f'{html}<div class="cxr-split"><div><i style="width:{negative_probability:.1%}"></i></div>{legend}</div>'


def _render_notes(prediction: Prediction, rule: DecisionRule, input_warning: str | None) -> str:
    html = ""
    if input_warning:
        html = render_paragraph(f"{input_warning} Do not rely on this prediction.", "cxr-warning")
    elif _is_coarse_label_uncertain(prediction, rule, None):
        html = render_paragraph(
            f"{_describe_uncertainty(prediction, rule)} Do not rely on this prediction.", "cxr-warning"
        )
    if rule.abnormal_threshold is not None:
        html += render_paragraph(f"This model predicts abnormal from {rule.abnormal_threshold:.1%}.", "cxr-caption")
    if prediction["corrections"]:
        html += render_paragraph(f"The image was {'; '.join(prediction['corrections'])}.", "cxr-caption")
    return html


def _describe_uncertainty(prediction: Prediction, rule: DecisionRule) -> str:
    if (label := prediction["label"] or "") in rule.uncertain_labels:
        return f"This model cannot reliably distinguish {get_display_name(label)} from other disease."
    return f"{get_display_name(label)} is below the confidence threshold of {rule.confidence_threshold:.0%}."


def render_classes(prediction: Prediction, rule: DecisionRule, input_warning: str | None) -> str:
    """A bar for each label but the negative one, most probable first. Empty if that label is only `ABNORMAL`."""
    probabilities = prediction["probabilities"] or {}
    labels = sorted(probabilities.keys() - {rule.negative_label}, key=lambda label: (-probabilities[label], label))
    if labels == [ABNORMAL]:
        return ""
    bars = [
        render_bar(
            get_display_name(label), probabilities[label], "" if label == prediction["label"] else "cxr-bar-muted"
        )
        for label in labels
    ]
    heading, note = render_term("Class", _CLASS_DEFINITION), ""
    if prediction["uncertain"] and not _is_coarse_label_uncertain(prediction, rule, input_warning):
        heading += f" {UNCERTAIN_BADGE}"
        note = render_paragraph(f"{_describe_uncertainty(prediction, rule)} Do not rely on the class.", "cxr-caption")
    return f'<section class="cxr-classes"><h4>{heading}</h4>{"".join(bars)}{note}</section>'


def _render_findings(prediction: Prediction, rule: DecisionRule) -> str:
    """The findings that reach their thresholds, and the others folded. A click on one selects its heat map."""
    if not (probabilities := prediction["findings"]):
        return ""
    thresholds = dict(zip(rule.findings, rule.finding_thresholds, strict=True))
    positive_names = list(rank_positive_findings(prediction, rule))
    negative_names = [name for name in rule.findings if name not in positive_names]
    negative_names.sort(key=lambda name: thresholds[name] - probabilities[name])

    def render_bars(names: list[str], css_class: str) -> str:
        buttons = (
            f'<button data-finding="{escape_html(name)}" title="Show its heat map">'
            f"{render_bar(format_finding(name), probabilities[name], css_class, thresholds[name])}</button>"
            for name in names
        )
        return f'<div class="cxr-bars">{"".join(buttons)}</div>'

    html = render_bars(positive_names, "") if positive_names else "<p>No finding reaches its threshold.</p>"
    if negative_names:
        summary = f"<summary>{len(negative_names)} below the threshold</summary>"
        html += f"<details>{summary}{render_bars(negative_names, 'cxr-bar-muted')}</details>"
    return f'<section class="cxr-findings"><h4>{render_term("Findings", _FINDING_DEFINITION)}</h4>{html}</section>'


def describe_scope(rule: DecisionRule) -> str:
    """What the model looks for, and so what its negative label covers."""
    classes = [get_display_name(label) for label in rule.labels if label not in (rule.negative_label, ABNORMAL)]
    names = dict.fromkeys([*classes, *map(format_finding, rule.findings)])
    sentences = [f"Looked for: {', '.join(names)}."] if names else []
    if rule.negative_label:
        scope = "only these" if names else "only the abnormalities in the model's training data"
        sentences.append(f"“{get_display_name(rule.negative_label)}” covers {scope}, and does not rule out disease.")
    return " ".join(sentences)
