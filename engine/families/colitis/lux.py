"""The LUX pipeline."""

from typing import Any

from ...decoding.decoder import TokenSequence
from ...runtime.task import ModelOutput, PipelineCoroutine, Task
from .pipeline import ColitisPipeline
from .preprocessing import ColitisInput


class LuxPipeline(ColitisPipeline):
    frame_stages = ("encoder", "graph")

    def coroutine(self, task: Task, row: range) -> PipelineCoroutine:
        outputs = self.graded(row)
        if refusal := self.refuse_encoded(task, outputs):
            return ModelOutput(refusal=refusal)
        inputs = {name: self.frames.view(name, row) for name in self.manifest.stages["memory"].inputs}
        drafter = self.drafter(task.params, self.table, self.templates(outputs))
        sequence = TokenSequence(inputs, task.params, drafter=drafter)
        sequence.region_of = self.region_of(outputs)
        yield [sequence]
        return ModelOutput(outputs, [sequence])

    def describe(self, model_input: ColitisInput, output: ModelOutput) -> dict[str, Any]:
        return self.report(model_input, output, self.so_far(output.sequences)[0])
