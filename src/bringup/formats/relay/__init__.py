"""Reading Relay, the text format of TVM up to 0.19, as an ONNX graph."""

from bringup.formats.relay.convert import load_relay

__all__ = ["load_relay"]
