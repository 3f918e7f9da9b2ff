import math

import pytest

from cxr_hf.data.attributes import Attribute, find_attribute_columns, parse_age


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("58", 58),
        ("5.8e+01", 58),
        ("058Y", 58),
        ("58,5 years", 58.5),
        ("018M", 1.5),
        ("000D", 0),
        ("90+", 90),
        (">89", 89),
        ("120", 120),
    ],
)
def test_age_is_parsed_in_years(cell, expected):
    assert parse_age(cell) == expected


@pytest.mark.parametrize("cell", ["", "414", "148Y", "-1", "adult", "40-65", "1961-03-02", "nan"])
def test_invalid_age_is_unknown(cell):
    assert math.isnan(parse_age(cell))


@pytest.mark.parametrize(
    ("text", "cells", "expected"),
    [
        ("age", ["39.9", "040Y", "65", "155"], ["under 40", "40 to under 65", "65 and over", ""]),
        ("bmi:18.5", ["18,4", "200", "high"], ["under 18.5", "18.5 and over", ""]),
        ("Patient Gender", ["F", "female", "M", "U", "n/a"], ["female", "female", "male", "", ""]),
        ("view", ["AP Supine", "ap", "Postero-anterior", "apical"], ["AP", "AP", "PA", "apical"]),
        ("scanner", ["GE", "ge", "GE", "unknown"], ["GE", "GE", "GE", ""]),
    ],
)
def test_cells_are_assigned_to_subgroups(text, cells, expected):
    assert Attribute.parse(text).assign_subgroups(cells)[0].tolist() == expected


@pytest.mark.parametrize("text", ["", ":40", "age:", "age:65,40", "age:40,40", "age:old", "age:inf"])
def test_malformed_attribute_is_rejected(text):
    with pytest.raises(ValueError, match="--by"):
        Attribute.parse(text)


@pytest.mark.parametrize(
    "header",
    [
        ["Follow-up #", "Patient Gender", "Patient Age", "View Position"],
        ["Frontal/Lateral", "Sex", "Age", "AP/PA"],
        ["gender", "sex", "anchor_age", "ViewPosition"],
    ],
)
def test_columns_are_found_in_the_public_datasets_headers(header):
    assert find_attribute_columns(header, ["sex", "age", "view", "ward"]) == {"sex": 1, "age": 2, "view": 3}
