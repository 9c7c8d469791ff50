"""The Open Inference Protocol's messages (KServe v2), with Triton's extension for binary tensors."""

import io
import math
import struct
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ....engine import InputError
from ....engine.settings import Count, Size
from ..replies import reply
from ..uploads import Choices, Upload

JSON_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"
_MAX_JSON = 16_000_000  # bytes: parsed, it takes many times its size
_Output = Literal["caption", "status", "grade", "record", "finish_reason"]
_USUAL: tuple[_Output, ...] = ("caption", "status", "grade", "record")  # where a request names none
_OUTPUTS = (*_USUAL, "finish_reason")
_INPUTS = {"file": ("BYTES", [1]), "pixels": ("UINT8", [-1, -1, 3]), "mask": ("BYTES", [1])}
_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]


class _Parameters(Choices):
    """With those that Triton's clients add."""

    timeout: int = Field(0, ge=0, lt=2**64)  # microseconds; 0 is none
    priority: int = Field(0, ge=0)  # there is one level, as in a Triton model that configures no others


class TensorParameters(msgspec.Struct):
    binary_data_size: Count | None = None
    binary_data: bool | None = None


class InputTensor(msgspec.Struct):
    name: Literal["file", "pixels", "mask"]
    datatype: Literal["BYTES", "UINT8"]
    shape: list[Size]
    data: list[Any] = []
    parameters: TensorParameters = msgspec.field(default_factory=TensorParameters)

    def value(self, binary: io.BytesIO) -> Any:
        """Returns the tensor as bytes or an array, from its JSON data (base64 for a file) or from `binary`."""
        (datatype, shape), size = _INPUTS[self.name], self.parameters.binary_data_size
        fits = len(shape) == len(self.shape) and all(a in (-1, b) for a, b in zip(shape, self.shape, strict=True))
        if self.datatype != datatype or not fits:
            raise InputError(f"`{self.name}` is {datatype} of shape {shape}.")
        if size is None and datatype == "BYTES":
            return msgspec.convert(self.data, tuple[bytes])[0]
        if size is None:
            nested = self.data and isinstance(self.data[0], list)
            rows = msgspec.convert(self.data if nested else [[self.data]], list[list[list[_Byte]]])
            data = b"".join(bytes(values) for row in rows for values in row)
        else:
            data = binary.read(min(size, 1 << 40))
        if datatype == "BYTES" and len(data) >= 4 and struct.unpack_from("<I", data)[0] == len(data) - 4:
            return data[4:]
        if datatype == "UINT8" and len(data) == math.prod(self.shape):
            return np.frombuffer(data, np.uint8).reshape(self.shape)
        raise InputError(f"The data of `{self.name}` is truncated, or does not fit its shape.")


class OutputTensor(msgspec.Struct):
    name: _Output
    parameters: TensorParameters = msgspec.field(default_factory=TensorParameters)


class InferenceRequest(msgspec.Struct):
    inputs: list[InputTensor]
    outputs: list[OutputTensor] = []
    id: str | None = None
    parameters: dict[str, bool | int | float | str] = {}


def model_metadata(name: str) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "lesioncap",
        "inputs": [{"name": key, "datatype": kind, "shape": shape} for key, (kind, shape) in _INPUTS.items()],
        "outputs": [{"name": key, "datatype": "BYTES", "shape": [-1]} for key in _OUTPUTS],
    }


def model_config(name: str) -> dict[str, Any]:
    """Returns the model's description as Triton's configuration extension gives it."""
    types = {"BYTES": "TYPE_STRING", "UINT8": "TYPE_UINT8"}
    inputs = [
        {"name": key, "data_type": types[kind], "dims": shape, "optional": True}
        for key, (kind, shape) in _INPUTS.items()
    ]
    outputs = [{"name": key, "data_type": types["BYTES"], "dims": [-1]} for key in _OUTPUTS]
    return {
        "name": name,
        "platform": "lesioncap",
        "backend": "lesioncap",
        "max_batch_size": 0,
        "input": inputs,
        "output": outputs,
    }


@dataclass(frozen=True)
class Inference:
    upload: Upload
    outputs: dict[_Output, bool]  # whether each is wanted in binary
    id: str | None

    @classmethod
    def read(cls, body: bytes, json_length: int | None, arrived: float) -> Self:
        """Parses a request's body, whose first `json_length` bytes are JSON and the rest binary tensors.

        `arrived` is on the monotonic clock, and the request's `timeout` runs from it.
        """
        binary = io.BytesIO(body)
        if len(text := binary.read(len(body) if json_length is None else min(json_length, len(body)))) > _MAX_JSON:
            raise HTTPException(413, f"A request's JSON has up to {_MAX_JSON:,} bytes; send the tensors in binary.")
        try:
            request = msgspec.json.decode(text, type=InferenceRequest)
            inputs = {tensor.name: tensor.value(binary) for tensor in request.inputs}
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise HTTPException(400, f"This is not an inference request: {error}.") from None
        if len(inputs) < len(request.inputs) or ("file" in inputs) == ("pixels" in inputs):
            raise InputError("Give either `file` or `pixels`, and each input once.")
        default = bool(request.parameters.pop("binary_data_output", False))
        wanted = {output.name: output.parameters.binary_data for output in request.outputs} or dict.fromkeys(_USUAL)
        choices = _Parameters.model_validate(request.parameters)
        deadline = arrived + choices.timeout / 1e6 if choices.timeout else None
        upload = Upload(inputs.get("file", inputs.get("pixels")), inputs.get("mask"), choices, deadline)  # type: ignore[arg-type]
        return cls(upload, {name: default if flag is None else flag for name, flag in wanted.items()}, request.id)

    def respond(self, model: str, records: list[dict[str, Any]]) -> Response:
        """Returns the protocol's response with the outputs that the request asked for."""
        outputs, tail = [], b""
        for name, binary in self.outputs.items():
            texts = [_text(name, record) for record in records]
            tensor: dict[str, Any] = {"name": name, "datatype": "BYTES", "shape": [len(texts)]}
            if binary:
                data = b"".join(struct.pack("<I", len(item)) + item for item in map(str.encode, texts))
                tensor["parameters"], tail = {"binary_data_size": len(data)}, tail + data
            outputs.append(tensor if binary else tensor | {"data": texts})
        content = {"model_name": model, "model_version": VERSION, "outputs": outputs}
        content |= {} if self.id is None else {"id": self.id}
        if not tail:
            return reply(content)
        head = msgspec.json.encode(content)
        return Response(head + tail, headers={JSON_LENGTH: str(len(head))}, media_type="application/octet-stream")


def _text(name: _Output, record: dict[str, Any]) -> str:
    if name == "record":
        return msgspec.json.encode(record).decode()
    return (record["grade"]["label"] if name == "grade" and record["grade"] else record[name]) or ""
