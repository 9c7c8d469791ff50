"""Optimum's ONNX Runtime T5. It runs in an environment of its own, since it does not take Transformers 5.

Arguments: a folder that holds `t5`, the precision, the encoder's length and the threads. For each line of
`beams tokens` that it reads, it decodes and prints how many tokens came.
"""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any


def load(scratch: Path, precision: str, threads: int) -> Any:
    import onnxruntime
    from optimum.onnxruntime import AutoQuantizationConfig, ORTModelForSeq2SeqLM, ORTQuantizer

    exported, options, names = scratch / "optimum", onnxruntime.SessionOptions(), {}
    options.intra_op_num_threads = threads
    if not exported.exists():
        ORTModelForSeq2SeqLM.from_pretrained(scratch / "t5", export=True, use_merged=False).save_pretrained(exported)
    for part in ("encoder", "decoder", "decoder_with_past"):
        names[f"{part}_file_name"] = f"{part}_model{'_quantized' * (precision == 'int8')}.onnx"
        if precision == "int8":
            quantizer = ORTQuantizer.from_pretrained(exported, f"{part}_model.onnx")
            quantizer.quantize(AutoQuantizationConfig.avx512_vnni(is_static=False), exported)
    return ORTModelForSeq2SeqLM.from_pretrained(exported, session_options=options, use_merged=False, **names)


def main(scratch: str, precision: str, keys: str, threads: str) -> None:
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    import torch

    torch.set_num_threads(1)  # its own threads would fight ONNX Runtime's
    with redirect_stdout(sys.stderr):
        model = load(Path(scratch), precision, int(threads))
    for line in sys.stdin:
        beams, tokens = map(int, line.split())
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        print(model.generate(torch.full((1, int(keys)), 8), num_beams=beams, **lengths).shape[1] - 1, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
