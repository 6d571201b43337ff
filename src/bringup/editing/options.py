"""The options of the jobs that write one model."""

from bringup.frame.option import REQUIRED, option

MODEL_OUTPUT = option("-o --output", "OUT.onnx", "The file to write; .onnxtxt for text.", REQUIRED)
EXTERNAL_DATA = option(
    "--external-data/--no-external-data",
    help="Put large weights in OUT.onnx.data. Default: if external already, or over 1.9 GB.",
)
