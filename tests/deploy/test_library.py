"""The exported folder, built as its README says: here, for ARM, and with the sanitizers.

These tests are in one file, so that one process makes each build once.
"""

import io
import json
import multiprocessing
import re
import struct
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from lit_shift import CosineHashHead, optimize_for_inference
from lit_shift.cli.main import main
from lit_shift.cli.predict import printable
from lit_shift.inference import Predictor, export_cpp
from lit_shift.native import backend
from lit_shift.native.build import CPU
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import checkpoint as checkpoints
from tests.deploy.library import Library, Model, build, run
from tests.samples import CLASSES, TINY, photo, swapping_profile
from tests.support import ROOT, assert_near, scramble_norms

RECORD = Preprocessing(CLASSES, [0.5, 0.4, 0.3], [0.2, 0.25, 0.3], 22, 19, "bicubic", "center")
# Between them they have every kind of step and of shortcut.
NETWORKS = {
    "addressnet_20": TINY,
    "addressnet_32_shuffle": TINY,
    "enhanced_addressnet_20_concat": {
        "stages": [[48, 2, 1, 4, 4], [96, 1, 2, 4, 4]],
        "stem_width": 16,
    },
    "address_mobilenet_025": {},
    "shiftresnet_20": {"stages": [[12, 1, 1, 2, 2], [16, 1, 2, 2, 2]], "stem_width": 12},
}
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


def network(name="addressnet_20", **options):
    torch.manual_seed(0)
    return scramble_norms(
        timm.create_model(name, **{"num_classes": 3, **NETWORKS[name], **options})
    ).eval()


def sections(model, record=RECORD, calibration=None):
    return export_cpp.sections(export_cpp.planned(model, calibration), record)


def write(path, *arguments, **options):
    path.write_bytes(export_cpp.packed(sections(*arguments, **options)))
    return path


def prepared(image, record=RECORD):
    square, excess = record.resize().batch([image])
    return record.crop()(square, excess=excess)


def probabilities(fast, image, record=RECORD):
    return fast(prepared(image, record))[0, : len(record.classes)].softmax(0)


def printed(result, classes=CLASSES):
    """[images, classes], from the example's lines."""
    found = {}
    for line in result.stdout.splitlines():
        path, probability, name = line.split("\t")
        found.setdefault(path, {})[name] = float(probability)
    return torch.tensor([[own[name] for name in classes] for own in found.values()])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "my model [é]"
    export_cpp.write_cpp(export_cpp.planned(network()), RECORD, out)
    return out


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each network's file in each type, and what `optimize_for_inference` makes of it."""
    work, found = tmp_path_factory.mktemp("models"), {}
    for name in NETWORKS:
        made, batches = network(name), [torch.randn(4, 3, 19, 19)]
        for dtype, calibration in [(torch.float32, None), (torch.int8, batches)]:
            fast = optimize_for_inference(made, dtype=dtype, calibration=calibration)
            found[write(work / f"{name}.{dtype}", made, RECORD, calibration)] = fast
    return found


@pytest.fixture(scope="module")
def built(folder):
    return build(folder, "build")


@pytest.fixture(scope="module")
def library(built):
    return Library(built / "liblit_shift.so")


def test_the_library_is_small_and_needs_only_the_c_and_cpp_runtimes(built):
    assert (built / "liblit_shift.so").stat().st_size < 2e6
    dynamic = run("readelf", "--dynamic", built / "liblit_shift.so").stdout
    needed = set(re.findall(r"NEEDED.*\[(?:lib|ld-)([a-z_+]+)", dynamic))
    assert {"c"} <= needed <= {"c", "m", "stdc++", "gcc_s", "pthread", "linux"}


def test_a_project_without_a_build_type_gets_optimised_kernels(folder, tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.16)", "project(parent NONE)"]
    (tmp_path / "CMakeLists.txt").write_text(
        "\n".join([*lines, f'add_subdirectory("{folder}" model)'])
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    units = json.loads((tmp_path / "build/compile_commands.json").read_text())
    assert units and all("-O3" in unit["command"].split() for unit in units)


def test_the_header_is_c_and_the_docs_example_builds(folder, built, tmp_path):
    [example] = re.findall(r"```c\n(.*?)```", (ROOT / "docs/deploy.md").read_text("utf-8"), re.S)
    (tmp_path / "main.c").write_text(example.replace("model.bin", str(folder / "model.bin")))
    strict = ["-std=c99", "-pedantic", "-Wall", "-Werror", f"-I{folder}/include"]
    link = [f"-L{built}", "-llit_shift", f"-Wl,-rpath,{built}"]
    run("gcc", *strict, tmp_path / "main.c", *link, "-o", tmp_path / "main")
    assert [line.split()[0] for line in run(tmp_path / "main").stdout.splitlines()] == CLASSES


def test_it_is_the_engine_of_optimize_for_inference_bit_for_bit(library, models):
    assert library("instruction_set").decode() == backend.instruction_set()
    for path, fast in models.items():
        for threads in (1, 3):
            with Model(library, path, threads) as model:
                for size in [(1, 1), (40, 33), (7, 18)]:
                    x = torch.randn(3, *size)
                    assert torch.equal(model.forward(x), fast(x[None])[0])


def test_files_of_format_1_give_the_answers_that_they_gave(library, tmp_path):
    """A change to the engine's structs or packing fails here, until it raises the format."""
    with tarfile.open(ROOT / "tests/released/cpp_format_1.tar.xz") as archive:
        stored = {member.name: archive.extractfile(member).read() for member in archive}
    answers, pixels = json.loads(stored["answers.json"]), Image.open(io.BytesIO(stored["0.png"]))
    assert len(answers) == 6
    for name, expected in answers.items():
        (tmp_path / name).write_bytes(stored[name])
        with Model(library, tmp_path / name) as model:
            assert model.classes == CLASSES and model("colour") == b"stored"
            assert_near(model.classify(pixels), torch.tensor(expected), 1e-5)


def test_a_trained_checkpoint_gives_the_predictors_answers(built, cifar_folders, tmp_path, capsys):
    options = [f"--data.root={cifar_folders}", "--data.loader=torch", "--trainer.accelerator=cpu"]
    options += ["--trainer.max_epochs=1", f"--trainer.default_root_dir={tmp_path}"]
    options += [f"--model.model_kwargs={TINY}", '--model.head={"num_active": 2}']
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["lit-shift"])
        patch.setattr("lit_shift.cli.trainer.keep_freed_memory", lambda: None)
        main(["fit", "--config=cifar100/addressnet_20", *options])
    checkpoint = tmp_path / "version_0/checkpoints/last.ckpt"
    main(["export", str(checkpoint), str(tmp_path / "out"), "--format", "cpp"])
    assert "cmake --build" in capsys.readouterr().out
    photos = sorted(cifar_folders.glob("test/*/*"))
    result = run(built / "classify", "--threads=2", tmp_path / "out/model.bin", *photos)
    assert_near(printed(result), Predictor(checkpoint).probabilities(photos), 2e-6)

    int8 = ["--format=cpp", "--dtype=int8", f"--calibration={cifar_folders / 'train'}"]
    main(["export", str(checkpoint), str(tmp_path / "int8"), *int8])
    stored = checkpoints.read(str(checkpoint))
    record, model = checkpoints.preprocessing_of(stored), checkpoints.model_of(stored)
    x = torch.cat([prepared(path, record) for path in cifar_folders.glob("train/*/*")])
    fast = optimize_for_inference(model, dtype=torch.int8, calibration=x)
    same = (fast(x).argmax(1) == model(x).argmax(1)).sum()
    assert f"float32's class for {same} of the 24 calibration" in capsys.readouterr().out
    expected = torch.stack([probabilities(fast, path, record) for path in photos])
    assert_near(
        printed(run(built / "classify", tmp_path / "int8/model.bin", *photos)), expected, 2e-6
    )


def test_grey_models_and_outputs_without_a_name(library, tmp_path):
    made = network(in_chans=1, num_classes=5)
    record = replace(RECORD, mean=[0.4], std=[0.2], classes=["a\tb", "caf\udce9", ""])
    record, ends = replace(record, colour="srgb", grey_range=[-0.1, 4095]), np.zeros(2)
    with Model(library, write(tmp_path / "model.bin", made, record)) as model:
        assert model("grey_range", ends.ctypes.data, ends[1:].ctypes.data) == 1
        assert (model("colour"), ends.tolist()) == (b"srgb", record.grey_range)
        assert model.classes == record.classes
        expected = probabilities(optimize_for_inference(made), photo(1), record)
        assert_near(model.classify(photo(1)), expected, 1e-6)


def test_a_record_with_gaps_invents_nothing(library, tmp_path):
    made, x = network(), torch.randn(3, 9, 9)
    with Model(library, write(tmp_path / "m", made, Preprocessing(mean=[0.5] * 3))) as model:
        assert model.classes == ["0", "1", "2"]
        assert_near(model.forward(x), made(x[None])[0])
        with pytest.raises(ValueError, match=r"std, image_size, .* call lit_shift_forward"):
            model.classify(photo(0))


def test_wrong_arguments_are_named(library, folder):
    pixels, out = np.zeros(48, np.uint8), np.zeros(3, np.float32)
    rgb, to = pixels.ctypes.data, out.ctypes.data
    with Model(library, folder / "model.bin") as model:
        for call, cause in [
            (("classify", None, 4, 4, 12, to, 3), "image is NULL"),
            (("classify", rgb, 4, 4, 12, None, 3), "output is NULL"),
            (("classify", rgb, 0, 4, 12, to, 3), "positive, got 0 and 4"),
            (("classify", rgb, 4, -1, 12, to, 3), "positive, got 4 and -1"),
            (("classify", rgb, 4, 4, 11, to, 3), "row_bytes is 11"),
            (("classify", rgb, 4, 4, -12, to, 3), "row_bytes is 1844"),
            (("classify", rgb, 4, 4, 12, to, 2), "num_classes is 2, and the model has 3"),
            (("forward", rgb, 1, 2, 2, to, 3), "takes 3 channels, got 1"),
            (("forward", rgb, 3, 2**16, 2**16, to, 3), r"2\^31 pixels"),
            (("class_name", 3), "from 0 to 2, got 3"),
            (("class_name", -1), "from 0 to 2, got -1"),
        ]:
            with pytest.raises(ValueError, match=cause):
                model(*call)
    for call, cause in [
        (("num_classes", None), "model is NULL"),
        (("load", None, 1), "path is NULL"),
        (("load", b"model.bin", 0), "from 1 to 256, got 0"),
        (("load", bytes(folder / "absent"), 1), "absent: No such file"),
        (("load", bytes(folder), 1), "give the model.bin"),
    ]:
        with pytest.raises(ValueError, match=cause):
            library(*call)
    library("free", None)


def test_what_the_library_cannot_run_is_not_exported():
    cosine = network()
    cosine.head.fc = CosineHashHead(cosine.num_features, 3)
    for model, record, cause in [
        (timm.create_model("test_resnet"), RECORD, "export others as ONNX"),
        (network(global_pool="max"), RECORD, "average pooling"),
        (cosine, RECORD, "one linear layer"),
        (network(in_chans=1), RECORD, "takes 1 channels, and the record has 3"),
        (network(), replace(RECORD, classes=["a\0b"]), "NUL"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sections(model, record)


def test_logits_that_overflow_are_an_error(library, tmp_path):
    made = network()
    torch.nn.init.constant_(made.get_classifier().weight, 3e38)
    with (
        Model(library, write(tmp_path / "m", made)) as model,
        pytest.raises(ValueError, match="NaN or infinite"),
    ):
        model.classify(photo(0))


def test_a_damaged_or_foreign_file_is_refused(library, folder, tmp_path):
    whole = (folder / "model.bin").read_bytes()
    places = [*range(40), *range(40, len(whole), 97), len(whole) - 1]
    cases = [(whole[:size], "truncated") for size in places]
    cases += [(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :], ".") for at in places]
    cases += [(whole + b"\0", "in place of"), (whole.replace(b"\n", b"\r\n"), "damaged")]
    cases += [(whole[:8] + struct.pack("<Q", export_cpp.FORMAT + 1) + whole[16:], "formats 1 to 2")]
    cases += [((folder / "README.md").read_bytes(), "not a model.bin")]

    own, wider = (sections(network(num_classes=n), Preprocessing()) for n in (3, 4))
    cases += [
        (export_cpp.packed(own | {"weight": wider["weight"]}), "classifier does not fit"),
        (export_cpp.packed(own | {"packed_weights": own["packed_weights"][:99]}), "few weights"),
        (export_cpp.packed(own | {"gaps": b""}), "crop_size is 0"),
        (export_cpp.packed(own | {"channels_per_word": 2}), "neither in float32 nor in int8"),
        (export_cpp.packed(own | {"more": 1}), "more sections"),
        (export_cpp.packed(dict(list(own.items())[:-1])), "lacks the section 'bias'"),
    ]
    for content, cause in cases:
        (tmp_path / "m").write_bytes(content)
        with pytest.raises(
            ValueError, match=f"cannot load {re.escape(str(tmp_path))}/m: .*{cause}"
        ):
            Model(library, tmp_path / "m")


def test_threads_and_forked_processes_share_a_model(library, folder):
    photos = [photo(n % 3, n, (20 + n, 50 - n)) for n in range(24)]
    with Model(library, folder / "model.bin", threads=3) as model:
        expected = [model.classify(image).tolist() for image in photos]
        with ThreadPoolExecutor(4) as callers:
            assert [own.tolist() for own in callers.map(model.classify, photos)] == expected

        def in_child():
            with model:
                assert model.classify(photos[0]).tolist() == expected[0]

        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0


def test_each_instruction_set_can_be_chosen(built, models, tmp_path):
    photo(0).save(image := tmp_path / "0.ppm")
    for path, fast in models.items():
        for name in backend.INSTRUCTION_SETS:
            result = run(built / "classify", path, image, LIT_SHIFT_ISA=f" {name.upper()}")
            assert_near(printed(result)[0], probabilities(fast, image), 1e-5)
    result = run(built / "classify", path, image, status=1, LIT_SHIFT_ISA="neon")
    assert "LIT_SHIFT_ISA is 'neon'; use one of" in result.stderr


def display_p3():
    """sRGB's curves, with the primaries of a phone's camera."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = [(0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (at,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, at + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def linear_grey():
    profile = display_p3().replace(b"RGB ", b"GRAY", 1).replace(b"rTRC", b"kTRC")
    gamma = profile.index(b"para") + 12
    return profile[:gamma] + struct.pack(">i", 65536) + profile[gamma + 4 :]


def write_images(root):
    """Files of each kind that the example reads."""
    noise = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
    clear = Image.fromarray(noise).resize((41, 30))
    image = clear.convert("RGB")
    for mode, suffixes in [("RGB", "ppm jpg png"), ("L", "pgm jpg png"), ("1", "png")]:
        for suffix in suffixes.split():
            image.convert(mode).save(root / f"{mode}.{suffix}")
    for side in (87, 88, 181, 361):
        image.resize((403, side), Image.Resampling.NEAREST).save(root / f"large{side}.jpg")
    image.save(root / "progressive.jpg", progressive=True)
    image.quantize(9).save(root / "palette.png", transparency=2)
    for mode in ("RGBA", "LA"):
        clear.convert(mode).save(root / f"{mode}.png")
    for turn in range(10):
        exif = Image.Exif()
        exif.endian, exif[ExifTags.Base.Orientation] = "<>"[turn % 2], turn
        image.save(root / f"turn{turn}.{'png' if turn == 5 else 'jpg'}", exif=exif)
    image.save(root / "bad exif.jpg", exif=b"Exif\0\0MM\0*\xff\xff\xff\xf0")
    attribute, element = b'<a tiff:Orientation="6"/>', "<tiff:Orientation>3</tiff:Orientation>"
    exif[ExifTags.Base.Orientation] = 8
    image.save(root / "xmp.jpg", xmp=attribute)
    image.save(root / "exif and xmp.jpg", xmp=attribute, exif=exif)
    raw = f"\nexif\n{len(exif.tobytes()):8}\n" + exif.tobytes().hex("\n", 9)
    for key, text in [("XML:com.adobe.xmp", element), ("Raw profile type exif", raw)]:
        (texts := PngImagePlugin.PngInfo()).add_itxt(key, text, zip=True)
        image.save(root / f"{key[:3]}.png", pnginfo=texts)
    profiles = {"swapped": swapping_profile(), "P3": display_p3(), "damaged": b"no profile"}
    profiles["long"] = display_p3() + bytes(70_000)  # in two parts
    for name, profile in profiles.items():
        image.save(root / f"{name}.jpg", icc_profile=profile, exif=exif)
    clear.save(root / "clear P3.png", icc_profile=display_p3())
    for name, profile in [("linear", linear_grey()), ("misfit", swapping_profile())]:
        for suffix in ("jpg", "png"):
            image.convert("L").save(root / f"{name}.{suffix}", icc_profile=profile)
    (root / "comment.ppm").write_bytes(b"P6 # made by\r\n#hand\n41\t30 255\n" + image.tobytes())
    return sorted(root.iterdir())


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(("colour", "crop_mode"), [("srgb", "center"), ("stored", "square")])
def test_the_example_reads_files_as_the_predictor_does(built, tmp_path, colour, crop_mode):
    images, made = write_images(tmp_path), network()
    record = replace(RECORD, colour=colour, crop_mode=crop_mode)
    head = made.get_classifier()  # is centred and made steep, so that a pixel out of place shows
    head.bias.data -= probabilities(made, images[0]).detach().log()
    head.weight.data *= 20
    head.bias.data *= 20
    fast = optimize_for_inference(made)
    expected = torch.stack([probabilities(fast, image, record) for image in images])
    found = dict(zip((image.name for image in images), expected[:, 0].tolist(), strict=True))
    for pair in [("P3.jpg", "damaged.jpg"), ("linear.png", "L.png")]:
        assert (abs(found[pair[0]] - found[pair[1]]) > 1e-3) == (colour == "srgb")
    assert len(expected[:, 0].round(decimals=4).unique()) > 12
    result = run(built / "classify", write(tmp_path / "model.bin", made, record), *images)
    assert_near(printed(result), expected, 1e-5)


def test_the_example_prints_names_as_predict_does(built, tmp_path):
    names = ["café\tb\\", "it's\r\n\x1b", "'\"\x7f"]
    model = write(tmp_path / "model.bin", network(), replace(RECORD, classes=names))
    photo(0).save(image := tmp_path / "two\nlines.ppm")
    rows = [line.split("\t") for line in run(built / "classify", model, image).stdout.splitlines()]
    assert {(path, name) for path, _, name in rows} == {
        (printable(str(image)), printable(name)) for name in names
    }


def test_the_example_names_bad_files_and_goes_on(built, folder, tmp_path):
    write_images(tmp_path)
    causes = {"absent.jpg": "No such file", ".": "Is a directory", "RGB.gif": "not a JPEG"}
    photo(0).save(tmp_path / "RGB.gif")
    photo(0).convert("CMYK").save(tmp_path / "CMYK.jpg")
    photo(0).convert("L").convert("I;16").save(tmp_path / "deep.png")
    causes |= {"CMYK.jpg": "CMYK", "deep.png": "16 bits"}
    for name, content, cause in [
        ("half.jpg", (tmp_path / "RGB.jpg").read_bytes()[:-200], "Premature end"),
        ("half.png", (tmp_path / "RGB.png").read_bytes()[:-200], "truncated"),
        ("half.ppm", (tmp_path / "RGB.ppm").read_bytes()[:-1], "truncated"),
        ("huge.ppm", b"P6 4294967295 4294967295 255 abc", "truncated"),
        ("none.ppm", b"P6 0 0 255 ", "no pixels"),
        ("deep.ppm", b"P6 1 1 65535 abcdef", "must be 255"),
        ("bare.ppm", b"P6 1 #", "malformed"),
        ("empty.png", b"", "not a JPEG"),
    ]:
        (tmp_path / name).write_bytes(content)
        causes[name] = cause
    paths = [tmp_path / name for name in [*causes, "RGB.jpg"]]
    result = run(built / "classify", folder / "model.bin", *paths, "--top", 1, status=1)
    assert [line.split("\t")[0] for line in result.stdout.splitlines()] == [str(paths[-1])]
    for line, path, cause in zip(
        result.stderr.splitlines(), paths[:-1], causes.values(), strict=True
    ):
        assert line.startswith(f"classify: {path}: ") and cause in line
    for wrong in (["--top=0"], ["--threads", "2x"], ["--top"], ["--fast"]):
        assert "usage" in run(built / "classify", "model", "image", *wrong, status=2).stderr


def test_a_build_for_arm_gives_the_same_answers(folder, models, tmp_path):
    cross = re.findall(r"-DCMAKE\S+", (folder / "README.md").read_text())
    classify = build(folder, "arm", *cross) / "classify"
    assert re.search(
        r"fmla\tv\d+\.4s",
        run("aarch64-linux-gnu-objdump", "-d", classify.with_name("liblit_shift.so")).stdout,
    )
    images = [tmp_path / f"{label}.ppm" for label in range(2)]
    for label, image in enumerate(images):
        photo(label, size=(50, 17 + 90 * label)).save(image)
    for path, fast in models.items():
        expected = torch.stack([probabilities(fast, image) for image in images])
        # The first has no dot products, and the second has them.
        for processor in ["cortex-a53", "max"][: 1 + (fast.dtype == torch.int8)]:
            result = run(*QEMU, "-cpu", processor, classify, "--threads=2", path, *images)
            assert_near(printed(result), expected, 1e-5)


def test_the_extensions_own_sources_for_a_processor_compile_for_arm():
    """Those that ask which processor it is; the build above has the engine's."""
    sources = [CPU.root / "cpu/runtime.cpp", CPU.root / "cpu/micro/baseline.cpp"]
    headers = f"-isystem{torch.__path__[0]}/include"
    run("aarch64-linux-gnu-g++", *CPU.flags, headers, "-fsyntax-only", *sources)


def stress_program(folder, built, sanitizer):
    """Runs the baseline kernels, since a sanitizer does not see AVX's masked loads.

    The other kernels are linked as they were built, which saves compiling them again.
    """
    kernels = [*folder.glob("engine/cpu/micro/*baseline.cpp")]
    others = [file for file in built.glob("**/micro/*.o") if "baseline" not in file.name]
    [library] = built.glob("CMakeFiles/lit_shift.dir/Unity/*.cxx")
    flags = ["-std=c++17", f"-fsanitize={sanitizer}", "-DLIT_SHIFT_INFERENCE_ONLY", "-pthread"]
    headers = [f"-I{folder}/include", f"-I{folder}/engine", "-include", library]
    run("g++", *flags, *headers, "-c", ROOT / "tests/deploy/stress.cpp", "-o", built / "stress.o")
    run("g++", *flags, built / "stress.o", *kernels, *others, "-o", built / sanitizer)
    # Older sanitizers cannot place their shadow memory in a widely randomised address space.
    return "env", "LIT_SHIFT_ISA=baseline", "setarch", "-R", built / sanitizer


def forged(whole, random):
    """The file with one or two of its numbers changed, and a checksum that agrees."""
    words = np.frombuffer(whole + bytes(-len(whole) % 8), np.int64).copy()
    small = np.flatnonzero((words[4:] != 0) & (abs(words[4:]) < 2**20)) + 4
    for at in random.choice([*small, *(small[:-1] + 1)], random.integers(1, 3)):
        near = int(words[at]) % 2**20
        words[at] = random.choice([0, -1, 1, 2, near + 1, near - 1, near * 2, near + 16, 2**62])
    body = words.tobytes()[32 : len(whole)]
    return whole[:24] + struct.pack("<Q", zlib.crc32(body)) + body


def test_no_file_leads_out_of_bounds(folder, built, models, tmp_path):
    stress, random = stress_program(folder, built, "address"), np.random.default_rng(0)
    assert run(*stress, 1, *models).stdout == "ok\n" * len(models)
    tiny = [path.read_bytes() for path in models if "mobilenet" not in path.name]
    for number in range(300):
        (tmp_path / str(number)).write_bytes(forged(tiny[number % len(tiny)], random))
    outcomes = run(*stress, 0, *tmp_path.iterdir()).stdout.splitlines()
    assert len(outcomes) == 300 and 20 < outcomes.count("ok") < 280
    assert not any("checksum" in outcome for outcome in outcomes)


def test_calls_from_several_threads_do_not_race(folder, built, models):
    result = run(*stress_program(folder, built, "thread"), 1, *models)
    assert result.stdout == "ok\n" * len(models) and not result.stderr
