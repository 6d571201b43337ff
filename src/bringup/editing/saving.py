"""Writing the one model that a command gives."""

import onnx_ir as ir

from bringup.editing.result import SavedModel
from bringup.formats.opened import Opened
from bringup.frame.model_files import ModelFile
from bringup.graph.inspection import value_infos
from bringup.graph.refine import describe_values
from bringup.graph.save import data_path_of, writes_external_data
from bringup.graph.walk import opset_of, real_inputs


def write_model(opened: Opened, model: ir.Model, file: ModelFile, external_data: bool | None) -> SavedModel:
    path = file.path
    data = data_path_of(path) if writes_external_data(model, path, external_data) else None
    known = describe_values(model)
    notes = (*opened.notes, *file.write(model, external_data))
    if external_data and not data:
        notes += ("No weight is large enough for external data, so all are in the model.",)
    inputs = value_infos(real_inputs(model.graph), known)
    outputs = value_infos(model.graph.outputs, known)
    return SavedModel(opened.label, path, data, opset_of(model), len(model.graph), inputs, outputs, notes)
