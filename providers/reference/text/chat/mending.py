"""Rearranges a chat for a template that is stricter than OpenAI's API. No mend drops any text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, zip_longest

from llama_wizard.generation import Message, Tool
from llama_wizard.providers.reference.text.calls.formats import ToolFormat
from llama_wizard.providers.reference.text.calls.notations import to_json
from llama_wizard.providers.reference.text.chat.renderer import parsed_arguments, tool_json
from llama_wizard.providers.reference.text.chat.sandbox import check_time

Chat = list[Message]

# For templates in which the user must speak first, and the assistant after a tool's result.
_OPENING = Message("user", "Hello.")
_ACKNOWLEDGEMENT = Message("assistant", "OK.")


def with_results_in_order(chat: Sequence[Message], one_call_a_turn: bool) -> Chat:
    """Clients match a result to its call by id, but most templates write no ids: there only its place tells."""
    turns: list[tuple[Message, Chat]] = []
    awaited: dict[str | None, Chat] = {}
    for message in chat:
        if message.role == "tool" and message.tool_call_id in awaited:
            awaited[message.tool_call_id].append(message)
        elif message.role == "tool" and turns and turns[-1][0].tool_calls:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
            if message.role == "assistant":
                awaited = {call.id: turns[-1][1] for call in message.tool_calls}
    ordered: Chat = []
    for message, results in turns:
        calls = message.tool_calls
        places = {call.id: place for place, call in enumerate(calls)}
        if len(places) == len(calls):
            results.sort(key=lambda result: places.get(result.tool_call_id or "", len(places)))
        if one_call_a_turn and len(calls) > 1:
            singles = [replace(message, tool_calls=calls[:1]), *(Message(message.role, "", (c,)) for c in calls[1:])]
            ordered += filter(None, chain.from_iterable(zip_longest(singles, results)))
        else:
            ordered += [message, *results]
    return ordered


def with_tools_described(chat: Chat, tools: Sequence[Tool], format: ToolFormat) -> Chat:
    listing = "\n".join(to_json(tool_json(tool)["function"]) for tool in tools)
    example = format.write([("tool_name", {"argument_name": "value"})])
    description = f"You can call these tools:\n{listing}\n\nTo call a tool, write:\n{example}"
    first, *rest = chat
    if first.role in ("assistant", "tool"):
        return [Message("system", description), *chat]
    return [replace(first, content=f"{description}\n\n{first.content}"), *rest]


def with_calls_as_text(chat: Chat, format: ToolFormat) -> Chat:
    def as_text(message: Message) -> Message:
        calls = format.write([(call.name, parsed_arguments(call)) for call in message.tool_calls])
        return replace(message, content=f"{message.content}\n{calls}".lstrip(), tool_calls=())

    return [as_text(message) if message.tool_calls else message for message in chat]


def with_stray_results_from_user(chat: Chat) -> Chat:
    """Results that follow no call become a user's message."""
    mended: Chat = []
    for is_result, run in groupby(chat, lambda message: message.role == "tool"):
        if is_result and not (mended and mended[-1].tool_calls):
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            mended.append(Message("user", "\n".join(results)))
        else:
            mended += run
    return mended


def _with_usual_roles(chat: Chat) -> Chat:
    usual = {"system": "system", "developer": "system", "assistant": "assistant", "tool": "tool"}
    return [
        message if (role := usual.get(message.role, "user")) == message.role else replace(message, role=role)
        for message in chat
    ]


def _without_empty_messages(chat: Chat) -> Chat:
    return [message for message in chat if message.content or message.tool_calls or message.role == "tool"] or chat


def _with_system_from_user(chat: Chat, keeps_leading: bool) -> Chat:
    """A system message stays where it is, so that the prompt before it is unchanged and can come from the cache."""
    leading = next((index for index, message in enumerate(chat) if message.role != "system"), len(chat))
    kept = leading if keeps_leading else 0
    return chat[:kept] + [replace(each, role="user") if each.role == "system" else each for each in chat[kept:]]


def _with_content_before_calls(chat: Chat) -> Chat:
    mended: Chat = []
    for message in chat:
        if message.content and message.tool_calls:
            mended += [Message(message.role, message.content), replace(message, content="")]
        else:
            mended.append(message)
    return mended


def _with_runs_joined(chat: Chat) -> Chat:
    joined: Chat = []
    for (role, has_calls), group in groupby(chat, lambda message: (message.role, bool(message.tool_calls))):
        run = list(group)
        if len(run) == 1 or has_calls or role == "tool":
            joined += run
        else:
            joined.append(replace(run[-1], content="\n\n".join(message.content for message in run)))
    return joined


def _with_missing_turns(chat: Chat) -> Chat:
    mended: Chat = []
    has_begun = False
    for message in chat:
        if message.role == "assistant" and not has_begun:
            mended.append(_OPENING)
        elif message.role == "user" and mended and (mended[-1].role == "tool" or mended[-1].tool_calls):
            mended.append(_ACKNOWLEDGEMENT)
        has_begun |= message.role != "system"
        mended.append(message)
    return mended


def arrangements(chat: Chat, format: Callable[[], ToolFormat]) -> Iterator[Chat]:
    """The chat as it is, then with every combination of mends. A mend is used only once all milder ones have failed."""
    # In the order in which they apply, each with its rank from the mildest.
    mends: list[tuple[int, Callable[[Chat], Chat]]] = [
        (0, _with_usual_roles),
        (2, _without_empty_messages),
        (8, lambda chat: with_calls_as_text(chat, format()) if any(each.tool_calls for each in chat) else chat),
        (4, with_stray_results_from_user),
        (7, partial(_with_system_from_user, keeps_leading=False)),
        (3, partial(_with_system_from_user, keeps_leading=True)),
        (5, _with_content_before_calls),
        (1, _with_runs_joined),
        (6, _with_missing_turns),
    ]
    for combination in range(2 ** len(mends)):
        check_time()
        mended = chat
        for mend in (mend for rank, mend in mends if combination >> rank & 1):
            before, mended = mended, mend(mended)
            if mended == before:  # so this combination was already tried without that mend
                break
        else:
            yield mended
