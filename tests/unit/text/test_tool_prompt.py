from splitserve.text.formats.known import SMOLLM2
from splitserve.text.tool_prompt import with_tools_listed


def test_a_schema_is_listed_with_its_type_first_wherever_the_client_put_it():
    def listed(schema):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        return with_tools_listed([{"role": "user", "content": "Hi"}], [tool], SMOLLM2)[0]["content"]

    assert '{"type": "object", "properties": {}}' in listed({"properties": {}, "type": "object"})
    assert '"parameters": {"properties": {}}' in listed({"properties": {}})
