"""The options that OpenAI's chat completions and text completions share."""

from typing import Literal

from pydantic import Field

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json
from llama_wizard.server.bodies import Body
from llama_wizard.server.sampling import SamplingBody


class StreamOptions(Body):
    """What a stream carries besides the answer."""

    include_usage: bool = False


class NamedSchema(Body):
    """A JSON Schema, with labels that the model is not shown."""

    name: str = ""
    description: str = ""
    rules: Json = Field({}, alias="schema")
    strict: bool = False  # a schema is enforced either way


class ResponseFormat(Body):
    """Whether the answer is free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @classmethod
    def translate(cls, given: Json) -> Json:
        """llama.cpp's clients put the schema beside the type."""
        if "schema" in given and "json_schema" not in given and given.get("type") != "text":
            return {"type": "json_schema", "json_schema": {"schema": given["schema"]}}
        return given

    def rules(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            problem = "In response_format, the type json_schema needs a json_schema field, and the reverse."
            raise OptionError("response_format", problem, "Give both or neither.")
        if self.json_schema:
            return self.json_schema.rules
        return {"type": "object"} if self.type == "json_object" else None


class OpenAiBody(SamplingBody):
    """The fields of both completion routes."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    # Labels that don't affect the answer.
    user: object = None
    safety_identifier: object = None
    prompt_cache_key: object = None
    metadata: object = None
