"""One conversation in each of the three chat protocols.

A conversation is a list of ("system" | "user", text), ("assistant", reasoning, text, [(id, name, arguments)])
and ("tool", id, text). Tools are {name: schema}.
"""

import json

CHAT, MESSAGES, RESPONSES = PATHS = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]


def _chat_message(role, *rest):
    if role == "tool":
        return {"role": role, "tool_call_id": rest[0], "content": rest[1]}
    if role != "assistant":
        return {"role": role, "content": rest[0]}
    calls = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for key, name, arguments in rest[2]
    ]
    return {"role": role, "reasoning_content": rest[0], "content": rest[1] or None, "tool_calls": calls}


def _blocks(role, *rest):
    if role == "tool":
        return [{"type": "tool_result", "tool_use_id": rest[0], "content": rest[1]}]
    if role != "assistant":
        return [{"type": "text", "text": rest[0], "cache_control": {"type": "ephemeral"}}]
    blocks = [{"type": "thinking", "thinking": rest[0], "signature": "x"}, {"type": "text", "text": rest[1]}]
    return blocks + [
        {"type": "tool_use", "id": key, "name": name, "input": given} for key, name, given in rest[2]
    ]


def _items(role, *rest):
    if role == "tool":
        return [{"type": "function_call_output", "call_id": rest[0], "output": rest[1]}]
    if role != "assistant":
        return [
            {
                "role": role.replace("system", "developer"),
                "content": [{"type": "input_text", "text": rest[0]}],
            }
        ]
    items = [{"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": rest[0]}]}]
    items += [{"type": "message", "role": role, "content": [{"type": "output_text", "text": rest[1]}]}]
    return items + [
        {"type": "function_call", "call_id": key, "name": name, "arguments": json.dumps(arguments)}
        for key, name, arguments in rest[2]
    ]


def request(path, turns, tools=None, max_tokens=1000):
    """The body for `path`, with thinking on."""
    functions = [
        {"name": name, "description": "Does it.", "parameters": s} for name, s in (tools or {}).items()
    ]
    body = {"model": "any", "max_output_tokens" if path == RESPONSES else "max_tokens": max_tokens}
    if path == CHAT:
        body |= {"messages": [_chat_message(*turn) for turn in turns], "reasoning_effort": "high"}
        return body | {"tools": [{"type": "function", "function": function} for function in functions]}
    if path == RESPONSES:
        body |= {"input": [item for turn in turns for item in _items(*turn)], "reasoning": {"effort": "high"}}
        return body | {"tools": [{"type": "function", "strict": False, **function} for function in functions]}
    system, messages = [], []
    for turn in turns:
        role = turn[0].replace("tool", "user")
        if role == "system" and not messages:
            system += _blocks(*turn)
        elif role == "user" and messages and messages[-1]["content"][-1]["type"] == "tool_result":
            messages[-1]["content"] += _blocks(*turn)
        else:
            messages.append({"role": role, "content": _blocks(*turn)})
    for function in functions:
        function["input_schema"] = function.pop("parameters")
    return body | {
        "system": system,
        "messages": messages,
        "tools": functions,
        "thinking": {"type": "adaptive"},
    }


def usage(reply):
    """(prompt tokens, those of them that were cached)"""
    counts = reply["usage"]
    if "cache_read_input_tokens" in counts:
        return counts["input_tokens"] + counts["cache_read_input_tokens"], counts["cache_read_input_tokens"]
    side = "prompt" if "prompt_tokens" in counts else "input"
    return counts[f"{side}_tokens"], counts[f"{side}_tokens_details"]["cached_tokens"]


def parse_stream(data):
    """The events of a stream in any protocol, which need not have ended well. Their names must match."""
    events = []
    for text in data.decode().removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in text.split("\n"))
        events.append(json.loads(fields["data"]))
        assert fields.get("event") == events[-1].get("type")
    return events
