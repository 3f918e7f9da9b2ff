"""Audits for shortcut learning and data leakage. `run.audit` runs them, and `report.write_report` saves the results."""

from enum import StrEnum

# These are here so that a reader of stored results need not import the audits, and with them scikit-learn.
FORMAT_VERSION = 1  # of audit.json
BASELINE_TITLES = {"majority": "Majority class", "thumbnail": "8 x 8 thumbnail", "histogram": "Intensity histogram"}
AUDIT_TITLES = {  # by the `name` in audit.json
    "class_by_source": "Label-source confounding",
    "near_copies": "Near-duplicate leakage",
    "shared_patients": "Patient leakage",
    "blind_baselines": "Shortcut baselines",
    "finding_shortcuts": "Shortcut baselines, findings",
    "lungs_removed": "Lung occlusion",
    "held_out_source": "Domain shift",
    "false_covid": "COVID-19 false positives",
    "harmless_changes": "Perturbation robustness",
    "borders": "Borders and screenshots",
    "heat_in_lungs": "CAM localization",
    "calibration": "Calibration per source",
    "finding_gain": "Gain over shortcuts, findings",
    "finding_shift": "Domain shift, findings",
    "finding_calibration": "Calibration, findings",
}


class AuditStatus(StrEnum):
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    NOT_RUN = "not run"
