"""How model families set their reasoning apart from the rest of an answer, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Enclosure:
    """A pair of marks around the start of an answer."""

    opener: str
    closer: str
    is_open: bool = False  # the prompt ends inside it

    @property
    def fixed_text(self) -> str:
        return f"{self.opener} {self.closer}"


@dataclass(frozen=True)
class Channels:
    """An answer is a row of messages, and each one's header says whether it is reasoning, content or a call."""

    reasoning_header: str
    content_header: str
    call_header: str  # with $name; empty if the tool format's own head is the header
    separator: str

    fixed_text = "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|eom|> <|call|> <|return|>"


Thinking = Enclosure | Channels

REASONING_MARKS = (
    Enclosure("<think>", "</think>"),
    Enclosure("[THINK]", "[/THINK]"),
    Enclosure("<|channel>thought", "<channel|>"),
    Enclosure("<seed:think>", "</seed:think>"),
    Enclosure("<|START_THINKING|>", "<|END_THINKING|>"),
    Enclosure("<|inner_prefix|>", "<|inner_suffix|>"),
    Enclosure("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
CHANNELS = (
    Channels("<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "", "<|end|><|start|>assistant"),
    Channels(" to=self<|message|>", " to=user<|message|>", " to=$name<|message|>", "<|eom|><|start|>assistant"),
)
# Marks that some families put around the content too. They are dropped.
CONTENT_MARKS = (
    Enclosure("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    Enclosure("<|START_TEXT|>", "<|END_TEXT|>"),
    Enclosure("<response>", "</response>"),
    Enclosure("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]", is_open=True),
    Enclosure("all\n", ">>>all\n"),
)
