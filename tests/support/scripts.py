"""A scripted conversation that every API's tests play: the model thinks and calls two tools, and then answers."""

from llama_wizard.generation import Chunk, ToolCall, Usage

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALLS = (ToolCall("call_a", "weather", '{"city": "Zürich"}'), ToolCall("call_b", "clock", "{}"))
CALLING = [
    Chunk("", reasoning="Ask "),
    Chunk("One ", reasoning="both."),
    Chunk("moment."),
    Chunk("", finish_reason="tool_calls", usage=Usage(20, 9, 16, 2), tool_calls=CALLS),
]
ANSWERING = [Chunk("Rain "), Chunk("at noon."), Chunk("", finish_reason="stop", usage=Usage(40, 4))]
CUT_SHORT = [Chunk("Rain", finish_reason="length", usage=Usage(40, 1))]
