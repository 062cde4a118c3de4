"""The whole command against bare networks, side by side: python benchmarks/speed.py DATA"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from common import gather, load_cell_table, print_row, run_bloodfilm

from bloodfilm.inference.runtime import import_quantization, onnxruntime
from bloodfilm.services.analysis.workers import count_cpus

BATCH = 8
PHOTOS = 20


def measure_throughput(network: Callable[[], object], seconds: float) -> float:
    network()
    start = time.perf_counter()
    batches = 0
    while time.perf_counter() - start < seconds:
        network()
        batches += 1
    return batches * BATCH / (time.perf_counter() - start)


def build_int8_resnet(work_directory: Path) -> Callable[[], object]:
    """Statically quantised and channels-last inside, which is ONNX Runtime's fastest. Weights do not affect speed."""
    images = torch.randn(BATCH, 3, 224, 224)
    tools = import_quantization()
    path = work_directory / "resnet.onnx"
    torch.onnx.export(timm.create_model("resnet50").eval(), (images,), path, input_names=["x"], dynamo=False)
    feed = iter([{"x": images.numpy()}])
    reader = type("Reader", (tools.CalibrationDataReader,), {"get_next": lambda self: next(feed, None)})()
    tools.quant_pre_process(path, path, skip_symbolic_shape=True)
    tools.quantize_static(path, path, reader, per_channel=True, activation_type=tools.QuantType.QUInt8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_cpus()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": images.numpy()})


@torch.no_grad()
def measure_attrigen_throughput() -> float:
    torch.set_num_threads(count_cpus())
    pair = [timm.create_model(name).eval() for name in ("swin_small_patch4_window7_224", "vgg16")]
    return measure_throughput(lambda: [network(torch.randn(BATCH, 3, 224, 224)) for network in pair], 3)


def make_phone_photos(fields: list[Path], directory: Path) -> Path:
    """12-megapixel JPEGs: four real fields each, behind a round field stop, with sensor noise."""
    directory.mkdir()
    lit = cv2.GaussianBlur(cv2.circle(np.zeros((3024, 4032), np.float32), (2016, 1512), 1700, 1, -1), (31, 31), 0)
    noise = np.random.default_rng(0).standard_normal((3024, 4032, 1), np.float32) * 3
    for number in range(PHOTOS):
        four = [cv2.resize(cv2.imread(str(path)), (2016, 1512)) for path in fields[number :: len(fields) // 4][:4]]
        photo = np.vstack([np.hstack(four[:2]), np.hstack(four[2:])]) * lit[..., None] + noise
        cv2.imwrite(str(directory / f"{number}.jpg"), np.clip(photo, 0, 255).astype(np.uint8))
    return directory


def time_python_interface(crops: Path) -> float:
    """Return the seconds that a script takes to analyse `crops`, with its start-up."""
    start = time.perf_counter()
    script = "import sys, bloodfilm; bloodfilm.analyze(sys.argv[1], single_cell=True).to_pandas()"
    subprocess.run([sys.executable, "-c", script, crops], check=True)
    return time.perf_counter() - start


def main(data_directory: Path, work_directory: Path) -> None:
    crops = gather(
        paths := list(load_cell_table(data_directory).query("dataset == 'pbc' and split == 'test'").path),
        work_directory / "crops",
    )
    resnet = build_int8_resnet(work_directory)
    before = measure_throughput(resnet, 4)
    runs = {
        name: run_bloodfilm("analyze", crops, "-o", work_directory / f"o{len(name)}", *name.split())
        for name in ("--single-cell", "")
    }
    api_seconds = time_python_interface(crops)
    bare = max(before, measure_throughput(resnet, 4))
    attrigen = measure_attrigen_throughput()
    print_row("Bare int8 ResNet-50", f"{bare:.0f} cells/s")
    print_row("Swin-S and VGG16 in PyTorch", f"{attrigen:.1f} cells/s")
    for name, run in runs.items():
        rate = len(paths) / run.seconds
        ratios = f"{rate / bare:.2f}x ResNet-50, {rate / attrigen:.0f}x AttriGen"
        print_row(f"analyze {name}", f"{rate:.0f} cells/s", ratios, f"{run.peak_mb:.0f} MB")
    print_row(
        "bloodfilm.analyze(single_cell=True)",
        f"{api_seconds / runs['--single-cell'].seconds:.2f} of the command's time",
    )
    fields = sorted(data_directory.glob("bcisc/original-images/*/*.jpg"))
    print_row(
        "One field, cold start", f"{run_bloodfilm('analyze', fields[0], '-o', work_directory / 'one').seconds:.2f} s"
    )
    run = run_bloodfilm("analyze", make_phone_photos(fields, work_directory / "photos"), "-o", work_directory / "phone")
    print_row("12-megapixel photo, in a batch with its start", f"{run.seconds / PHOTOS:.3f} s", f"{run.peak_mb:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
