import pytest

from nbtools.compat.onnxruntime_schemas import list_operator_schemas

pytestmark = pytest.mark.quick


def test_the_schemas_cover_contrib_operators_and_their_types():
    [schema] = [each for each in list_operator_schemas() if (each.domain, each.name) == ("com.microsoft", "FastGelu")]
    assert schema.since_version == 1
    assert schema.inputs[0].typeStr == schema.outputs[0].typeStr
    assert "tensor(float)" in schema.outputs[0].types
