"""Runs a serialised ONNX model in ONNX Runtime, after the onnx package has checked it."""

import onnx
import onnxruntime


def checked_runner(content):
    onnx.checker.check_model(content, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options)
    return lambda x: session.run(["output"], {"input": x})[0]
