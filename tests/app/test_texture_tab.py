import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from serving import open_tab, upload_files
from synthetic import create_phantom, encode_image, write_file

from cxr_hf import predict, segment_lungs
from cxr_hf.cli import main


def read_pixels(locator):
    return np.array(Image.open(io.BytesIO(base64.b64decode(locator.get_attribute("src").partition(",")[2]))))


@pytest.mark.browser
@pytest.mark.network
@pytest.mark.slow
def test_texture_tab_matches_cli_at_phone_width(open_page, app_url, chest, tmp_path):
    path = write_file(tmp_path / "chest.png", encode_image(chest[::2, ::2]))
    main(["texture", str(path), "--output", str(tmp_path / "maps"), "--maps", "separate"])
    with open_page(app_url, viewport={"width": 390, "height": 800}) as page:
        upload_files(page, path)
        expect(page.locator("#prediction img")).to_have_count(2)
        open_tab(page, "Texture")  # the last tab, which an overflowing tab bar would hide
        lungs, entropy = (page.locator(f"#texture img[alt^={name}]") for name in ("Lung", "Entropy"))
        expect(lungs).to_be_visible()
        actual_mask = np.ptp(read_pixels(lungs), axis=2) > 10
        expected_mask = np.array(Image.fromarray(segment_lungs(path)).resize(actual_mask.shape))
        assert (actual_mask & expected_mask).sum() / (actual_mask | expected_mask).sum() > 0.9
        initial_url = entropy.get_attribute("src")
        page.get_by_label("90°").check()
        expect(entropy).not_to_have_attribute("src", initial_url)
        (map_path,) = (tmp_path / "maps").rglob("*entropy-90*")
        assert np.array_equal(read_pixels(entropy), np.array(Image.open(map_path)))
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        blank_path = write_file(tmp_path / "blank.png", encode_image(create_phantom() * 0))
        upload_files(page, blank_path, "texture-upload")
        expect(page.locator("#texture")).to_contain_text(f"No lung mask. {predict(blank_path)[0]['reason']}")
        open_tab(page, "Predict")
        expect(page.locator("#prediction")).to_contain_text("blank.png")
