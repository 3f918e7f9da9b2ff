import gzip
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from pydicom import uid
from synthetic import create_phantom, encode_dicom, encode_image, encode_zip, write_file

from cxr_hf.reading import ReadError, errors, read_picture, walk
from cxr_hf.reading.errors import ErrorCode

PNG = encode_image(create_phantom())
IMAGES = {
    "a/IM0001": encode_dicom(create_phantom(), uid.ImplicitVRLittleEndian, bare=True),
    "a/IM0002": b"",
    "a/SR0001": encode_dicom(),
    "broken.JPG": b"text",
    "image.txt": PNG,
}
NON_IMAGES = {
    ".DS_Store": b"\0\0\0\1Bud1",
    "._image.png": b"\0\5\x16\7",
    "DICOMDIR": encode_dicom(),
    "INDEX": encode_dicom(SOPClassUID=uid.MediaStorageDirectoryStorage),
    "README": b"Open the viewer.",
    "empty.log": b"",
    "letter.docx": encode_zip({"[Content_Types].xml": b"", "word/media/logo.png": PNG}),
    "viewer.exe": b"MZ" + bytes(200),
}


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_read_error(path):
    (source,) = walk([path])
    with pytest.raises(ReadError) as error_info:
        read_picture(source)
    return error_info.value


@pytest.mark.parametrize("root", ["./disc", "disc.zip"])
def test_walk_yields_images_in_order_and_reports_skipped_files(root):
    contents = dict(reversed((IMAGES | NON_IMAGES).items()))
    write_file("disc.zip", encode_zip(contents))
    for name, data in contents.items():
        write_file(f"disc/{name}", data)
    skipped = {}
    sources = list(walk([root], skipped.__setitem__))
    assert [(source.name, source.read()) for source in sources] == [(f"{root}/{n}", d) for n, d in IMAGES.items()]
    assert list(skipped) == [f"{root}/{name}" for name in NON_IMAGES]
    assert skipped[f"{root}/INDEX"] == skipped[f"{root}/DICOMDIR"] != skipped[f"{root}/README"]


def walk_contents(root, contents):
    """Return the sources and the skip reasons, by relative path, of a directory or zip with `contents` and a PNG."""
    contents = contents | {"z.png": PNG}
    if root.endswith(".zip"):
        write_file(root, encode_zip(contents))
    else:
        for name, data in contents.items():
            write_file(f"{root}/{name}", data)
    skipped = {}
    sources = walk([root], lambda name, reason: skipped.update({name.removeprefix(f"{root}/"): reason}))
    return {source.name.removeprefix(f"{root}/"): source for source in sources}, skipped


@pytest.mark.parametrize("root", [".cache/disc", "disc.zip"])
@pytest.mark.parametrize("name", ["IM0001", "1.2.840.113619.2", "A7F3B2C1", "Dr. Smith chest"])
def test_corrupt_file_without_extension_is_an_error(root, name):
    dicom = encode_dicom(create_phantom())
    variants = {
        "empty": b"",
        "truncated preamble": dicom[:100],
        "truncated header": dicom[:300],
        "truncated pixels": dicom[:-100],
        "truncated signature": PNG[:1],
        "zeroed": bytes(len(dicom)),
        "erased": b"\xff" * len(dicom),
        "zeroed header": bytes(2000) + dicom[2000:],
        "corrupt prefix": dicom.replace(b"DICM", b"D?CM"),
        "corrupt signature": b"?" + PNG[1:],
        "random": np.random.default_rng(0).bytes(2000),
    }
    contents = {f"{variant}/{name}": data for variant, data in variants.items()}
    sources, skipped = walk_contents(root, contents)
    assert skipped == {}
    for path in contents:
        with pytest.raises(ReadError) as error_info:
            read_picture(sources[path])
        assert type(error_info.value) is ReadError, path


def test_text_under_a_scanner_name_is_an_error():
    sources, _ = walk_contents("disc", {"IM0001": b"<html>404 Not Found</html>"})
    assert "IM0001" in sources


@pytest.mark.parametrize("root", ["disc", "disc.zip"])
def test_non_images_without_extension_are_skipped(root):
    contents = {
        "README": b"",
        "LOCKFILE": b"",
        "LIESMICH": "Öffnen Sie den Viewer.\r\n".encode("cp1252"),
        "notes": "Open the viewer.".encode("utf-16"),
        "viewer.log.1": b"started\n",
        "bin/linux": b"\x7fELF" + bytes(200),
        "bin/macos": b"\xcf\xfa\xed\xfe" + bytes(200),
        "bin/windows": b"MZ" + bytes(200),
        ".gitkeep": b"",
        ".git/objects/ab/cdef": b"x\1\0\0",
        "__MACOSX/IM0001": bytes(200),
    }
    sources, skipped = walk_contents(root, contents)
    assert list(sources) == ["z.png"]
    assert len(skipped) == len(contents)


def encode_npy():
    file = io.BytesIO()
    np.save(file, create_phantom())
    return file.getvalue()


NIFTI = (348).to_bytes(4, "little") + bytes(340) + b"n+1\0" + create_phantom().tobytes()
UNSUPPORTED = {
    "a.nii": (NIFTI, "NIfTI.*SimpleITK"),
    "a.nii.gz": (gzip.compress(NIFTI), "NIfTI.*SimpleITK"),
    "b.nii": ((540).to_bytes(4, "big") + b"n+2\0" + bytes(600), "NIfTI.*SimpleITK"),
    "a.mha": (b"ObjectType = Image\r\nNDims = 2\r\nDimSize = 8 8\r\n", "MHA.*SimpleITK"),
    "a.nrrd": (b"NRRD0004\ntype: short\n", "NRRD.*SimpleITK"),
    "a.npy": (encode_npy(), "NumPy.*tifffile"),
}


@pytest.mark.parametrize("root", ["disc", "disc.zip"])
def test_unsupported_image_format_is_an_error_that_names_the_conversion(root):
    contents = {name: data for name, (data, _) in UNSUPPORTED.items()}
    sources, skipped = walk_contents(root, contents | {"log.gz": gzip.compress(b"text")})
    assert list(skipped) == ["log.gz"]
    for name, (data, pattern) in UNSUPPORTED.items():
        for source in (sources[name], write_file(name, data)):
            with pytest.raises(ReadError, match=pattern) as error_info:
                read_picture(source)
            assert error_info.value.code is ErrorCode.UNSUPPORTED_FORMAT


@pytest.mark.parametrize("root", ["disc", "disc.zip"])
def test_pdf_names_the_conversion_when_skipped_and_when_named(root):
    _, skipped = walk_contents(root, {"scan.pdf": b"%PDF-1.7\n"})
    assert "pdfimages" in skipped["scan.pdf"]
    assert get_read_error(write_file("scan.pdf", b"%PDF-1.7\n")).reason == skipped["scan.pdf"]


def test_named_paths_always_yield_in_the_order_given():
    write_file("notes.txt", b"text")
    os.mkfifo("pipe")
    paths = ["pipe", "notes.txt", "./absent", "nul\0"]
    assert [source.name for source in walk(paths)] == paths


def test_walk_is_lazy():
    write_file("a/1.png", PNG)
    Path("a/z").mkdir()
    sources = walk(["a"])
    assert next(sources).name == "a/1.png"
    write_file("a/z/2.png", PNG)
    assert next(sources).name == "a/z/2.png"


def test_link_loops_and_pipes_are_skipped():
    write_file("a/b/1.png", PNG)
    Path("a/b/loop").symlink_to("..")
    os.mkfifo("a/pipe.png")
    skipped = {}
    assert [source.name for source in walk(["a"], skipped.__setitem__)] == ["a/b/1.png"]
    assert list(skipped) == ["a/b/loop", "a/pipe.png"]


def test_nested_zips_are_read_concurrently_without_extraction():
    members = {f"../{level:02}.png": encode_image(np.full((9, 9), level, np.uint8)) for level in range(30)}
    write_file("a/outer.zip", encode_zip(members | {"inner": encode_zip(members)}))
    sources = list(walk(["a"]))
    assert sources[-1].name == "a/outer.zip/inner/../29.png"
    with ThreadPoolExecutor(4) as pool:
        levels = [round(image.pixels[0, 0] * 255) for image in pool.map(read_picture, sources)]
    assert levels == [*range(30)] * 2
    assert sorted(Path().rglob("*")) == [Path("a"), Path("a/outer.zip")]


def test_sources_from_zips_hold_no_file_descriptors():
    paths = [write_file(f"{index}.zip", encode_zip({"a.png": PNG})) for index in range(20)]
    descriptor_count = psutil.Process().num_fds()
    sources = list(walk(paths))
    assert [source.read() for source in sources] == [PNG] * 20
    assert psutil.Process().num_fds() <= descriptor_count


def get_zip_error_code(data):
    return get_read_error(write_file("a.zip", data)).code


def test_directory_or_zip_without_images_is_an_error():
    write_file("a/notes.txt", b"text")
    assert get_read_error("a").code is ErrorCode.NO_IMAGES
    assert get_zip_error_code(encode_zip({})) is ErrorCode.NO_IMAGES


def test_broken_link_in_a_directory_is_an_error():
    Path("a").mkdir()
    Path("a/link.png").symlink_to("absent.png")
    assert get_read_error("a").code is ErrorCode.NOT_FOUND


def test_invalid_zip_is_an_error():
    data = encode_zip({"a.png": PNG})
    flags_offset = data.index(b"PK\1\2") + 8
    assert get_zip_error_code(data[:-30]) is ErrorCode.CORRUPT
    assert get_zip_error_code(data[:200] + bytes(9) + data[209:]) is ErrorCode.CORRUPT
    assert get_zip_error_code(data[:flags_offset] + b"\1" + data[flags_offset + 1 :]) is ErrorCode.ENCRYPTED
    assert get_zip_error_code(encode_zip({"a.png": PNG}, zipfile.ZIP_BZIP2)) is ErrorCode.UNSUPPORTED_FORMAT


def test_zip_nesting_limit():
    data = encode_zip({"inner.zip": encode_zip({"inner.zip": encode_zip({"a.png": PNG})})})
    assert next(walk([write_file("a.zip", data)])).read() == PNG
    assert get_zip_error_code(encode_zip({"inner.zip": data})) is ErrorCode.TOO_LARGE


@pytest.mark.parametrize(
    ("limit_name", "size"),
    [
        ("MAX_ZIP_ENTRIES", 2),
        ("MAX_ZIP_INDEX_BYTES", 2 * (46 + len("a.png"))),
        ("MAX_ZIP_UNPACKED_BYTES", len(PNG)),
        ("MAX_FILE_BYTES", len(PNG)),
    ],
)
def test_zip_size_limit(monkeypatch, limit_name, size):
    data = encode_zip({"a.png": PNG, "b.txt": b""})
    monkeypatch.setattr(errors, limit_name, size)
    assert next(walk([write_file("a.zip", data)])).read() == PNG
    monkeypatch.setattr(errors, limit_name, size - 1)
    assert get_zip_error_code(data) is ErrorCode.TOO_LARGE


def test_nested_zips_share_one_entry_limit(monkeypatch):
    monkeypatch.setattr(errors, "MAX_ZIP_ENTRIES", 2)
    inner = encode_zip({"a.png": PNG, "b.png": PNG})
    assert get_zip_error_code(encode_zip({"inner.zip": inner})) is ErrorCode.TOO_LARGE


@pytest.mark.parametrize("root", ["disc", "disc.zip"])
def test_include_suffixes_yields_tables_but_not_their_macos_metadata(root):
    contents = {"a.png": PNG, "b/Labels.XLSX": NON_IMAGES["letter.docx"], "._c.csv": b"\0\5\x16\7", "c.csv": b"file"}
    write_file("disc.zip", encode_zip(contents))
    for name, data in contents.items():
        write_file(f"disc/{name}", data)
    names = [source.name for source in walk([root, "disc/b/Labels.XLSX"], include_suffixes=(".csv", ".xlsx"))]
    assert names == [f"{root}/a.png", f"{root}/b/Labels.XLSX", f"{root}/c.csv", "disc/b/Labels.XLSX"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_member_name_without_the_utf8_flag_is_decoded(encoding):
    encoded_name = "Müller.png".encode(encoding)
    placeholder = "x" * len(encoded_name)
    write_file("a.zip", encode_zip({placeholder: PNG}).replace(placeholder.encode(), encoded_name))
    assert [(source.name, source.read()) for source in walk(["a.zip"])] == [("a.zip/Müller.png", PNG)]
