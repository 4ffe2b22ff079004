"""Random conversations and tools, with odd floats and Unicode spaces, as transformers takes them."""

import itertools
import json

import vocabulary

TAGS = ["<think>", "</think>", "<tool_response>", "</tool_response>", "<tool_call>", "</parameter>", "\n"]
NUMBERS = [0, -7, 2**63 - 1, 2**64 - 1, -(10**30), 1.0, -0.0, 1e-5, 1e16, 0.1, 123456.789, 5e-324]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def random_text(rng):
    return vocabulary.random_text(rng, rng.choice([0, 1, 2, 5]), TAGS * 3).replace("\0", "")


def random_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 2 else 4)
    if kind == 4:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return {random_text(rng): random_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    lookalike = rng.choice(["1", "true", "None", "[]", '"a"'])
    return [random_text(rng), lookalike, rng.choice(NUMBERS), rng.choice([True, False, None])][kind]


def random_call(rng, name):
    keys = rng.sample(["path", "z", "a b", "é", '"'], rng.randrange(4))
    return {"name": name, "arguments": {key: random_value(rng) for key in keys}}


def random_schema(rng, depth=0):
    schema = {"type": rng.choice([*TYPES.values()])}
    if rng.random() < 0.7:
        schema["description"] = random_text(rng)
    if rng.random() < 0.3:
        schema[rng.choice(["default", "maximum", "const"])] = random_value(rng)
    if schema["type"] == "string" and rng.random() < 0.3:
        schema["enum"] = [random_text(rng), "b"]
    if schema["type"] == "array" and depth < 2:
        schema["items"] = random_schema(rng, depth + 1)
    return schema | (random_parameters(rng, depth + 1) if schema["type"] == "object" and depth < 2 else {})


def random_parameters(rng, depth=0):
    keys = rng.sample(["path", "Z", "a b", "é", "items"], rng.randrange(4))
    properties = {key: random_schema(rng, depth) for key in keys}
    return {"type": "object", "properties": properties, "required": keys[: rng.randrange(3)]}


def random_tools(rng):
    functions = [
        {"name": name, "description": random_text(rng), "parameters": random_parameters(rng)}
        for name in "gf"[: rng.randrange(3)]
    ]
    return [{"type": "function", "function": function} for function in functions]


def _roles(rng, with_tools):
    """Half are in the order of a real chat, which strict templates need, and half in any."""
    roles = ["system"] * rng.randrange(2) + ["user"]
    if rng.random() < 0.5:
        others = ["tool"] * with_tools + ["system"] * (rng.random() < 0.2)
        return roles + rng.choices(["user", "assistant", "assistant", *others], k=rng.randrange(7))
    for _ in range(rng.randrange(3)):
        roles += ["assistant", *["tool"] * rng.randint(1, 2)] * rng.randrange(1 + with_tools)
        roles += ["assistant", "user"]
    return roles[: rng.randint(2, max(len(roles), 2))]


def random_messages(rng, with_tools):
    """Calls have the ids that idem makes up, and results answer them in order."""
    roles, messages, n_calls, unanswered = _roles(rng, with_tools), [], 0, []
    for i, role in enumerate(roles):
        message = {"role": role, "content": random_text(rng)}
        if role == "user" and rng.random() < 0.1:
            message["content"] = f"<tool_response>{message['content']}</tool_response>"
        if role == "assistant" and rng.random() < 0.6:
            message["reasoning_content"] = message["thinking"] = random_text(rng)
        if role == "assistant":
            n_results = len([*itertools.takewhile("tool".__eq__, roles[i + 1 :])])
            n_new = n_results if rng.random() < 0.8 else rng.randrange(3) * with_tools
            unanswered = [
                {"id": f"call{n:05}", "type": "function", "function": random_call(rng, rng.choice("fg"))}
                for n in range(n_calls, n_calls + n_new)
            ]
            n_calls += n_new
            message |= {"tool_calls": [*unanswered]} if unanswered else {}
        if role == "tool" and unanswered:
            call = unanswered.pop(0)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        messages.append(message)
    return messages


def for_idem(messages, tools):
    """The messages, and the fields of the tools, as text_api takes them."""
    calls = [
        (i, call["function"]["name"], json.dumps(call["function"]["arguments"], indent=i % 2 or None))
        for i, message in enumerate(messages)
        for call in message.get("tool_calls", [])
    ]
    plain = [(m["role"], m["content"], m.get("reasoning_content")) for m in messages]
    return plain, {"tools": [json.dumps(tool) for tool in tools], "calls": calls}
